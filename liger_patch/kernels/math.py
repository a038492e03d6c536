"""Device functions that more than one kernel uses."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq, is_cuda

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)
# Where a running maximum starts. It is finite, so that a stretch of -inf gives exp(-inf), not exp(NaN).
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def wait_for_previous_kernel() -> None:
    """A kernel launched with `launcher.overlapping` calls this before it touches memory."""
    if cuda_capability_geq(9):
        gdc_wait()


@triton.jit
def let_next_kernel_start() -> None:
    """If the next kernel is launched with `launcher.overlapping`, it may now get as far as its wait."""
    if cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Start fetching the 128-byte lines at `pointers` into the L2 cache. NVIDIA only."""
    if is_cuda():
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def approximate(INSTRUCTION: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """One PTX instruction on fp32 values. NVIDIA only."""
    return tl.inline_asm_elementwise(INSTRUCTION + " $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    if is_cuda():  # noqa: SIM108 (Triton compiles both arms of a conditional expression)
        y = approximate("ex2.approx.ftz.f32", x)
    else:
        y = tl.exp2(x)
    return y


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Unlike tl.exp it flushes denormal results, which saves three instructions of five."""
    return exp2(x * LOG2E)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    """Two instructions where tl.log takes twenty. Near 1 its error of 2e-7 is absolute, and a denormal counts as 0."""
    if is_cuda():  # noqa: SIM108
        y = approximate("lg2.approx.ftz.f32", x) * LN2
    else:
        y = tl.log(x)
    return y


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    if is_cuda():  # noqa: SIM108
        y = approximate("rcp.approx.ftz.f32", x)
    else:
        y = 1 / x
    return y


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return reciprocal(1 + exp2(x * -LOG2E))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Good to a few units in the last place. Near zero the closed form cancels, so the Taylor series serves there."""
    s = x * x
    series = x + x * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835 + s * (-1382 / 155925)))))
    return tl.where(s < 0.14, series, 1 - 2 * reciprocal(exp2(x * (2 * LOG2E)) + 1))


@triton.jit
def rough_tanh(x: tl.tensor) -> tl.tensor:
    """Good to 11 bits on NVIDIA, in one instruction: enough for scores that torch would round to 16-bit floats."""
    if is_cuda():  # noqa: SIM108
        y = approximate("tanh.approx.f32", x)
    else:
        y = tanh(x)
    return y
