"""Each repair of Triton's interpreter. On a GPU the same tests show that the repairs are the GPU's behaviour."""

import math

import pytest
import torch
import triton
import triton.language as tl

from liger_patch import ops
from liger_patch.kernels.launcher import launch
from tests.support import BF16, DEVICE, FP32, ON_GPU, randn, tensor

FP8 = torch.float8_e4m3fn


@triton.jit
def probe(out, a, b, number, flag, steps, WHAT: tl.constexpr):
    index = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x, y = tl.load(a + index), tl.load(b + index)
    if WHAT == "arithmetic":
        x = tl.where(x < y, -x * 0.5, x + y)
    elif WHAT == "dot":
        x = tl.dot(x, y)
    elif WHAT == "maximum":
        x = tl.maximum(x, y) + tl.minimum(x, y)
    elif WHAT == "masked":
        x = tl.load(a + index, index < 0, other=1) + tl.load(a + index, (index > 0) & (steps == 3))
    elif WHAT == "scalars":
        for _ in range(steps):
            x += tl.where(flag, number.to(tl.float16).to(tl.float32), 0)
    tl.store(out + index, x.to(tl.float32).to(out.dtype.element_ty))


def run(what, a, b=None, dtype=FP32):
    out = torch.empty(16, 16, dtype=dtype, device=DEVICE)
    launch(probe, 1, out.device, out, a, a if b is None else b, 0.5, True, 3, what)
    return out


def block(dtype=FP32):
    return randn(16, 16, dtype=dtype, grad=False)


@pytest.mark.parametrize("dtype", [BF16, FP8])
def test_casts_round_to_nearest_and_come_back(dtype):
    x = block()
    assert torch.equal(run("cast", x, dtype=dtype).float(), x.to(dtype).float())
    assert torch.equal(run("cast", x.to(dtype)), x.to(dtype).float())


def test_fp8_saturates_and_keeps_nan():
    x = tensor([470.0, 1000.0, -math.inf, math.nan] * 64)
    torch.testing.assert_close(
        run("cast", run("cast", x, dtype=FP8))[0, :4], tensor([448, 448, -448, math.nan]), equal_nan=True
    )


def test_bf16_arithmetic():
    x, y = block(BF16), block(BF16)
    assert torch.equal(run("arithmetic", x, y, BF16), torch.where(x < y, -x * 0.5, x + y))
    torch.testing.assert_close(run("dot", x, y), x.float() @ y.float())


def test_maximum_passes_over_nan():
    y = block()
    assert torch.equal(run("maximum", y * math.nan, y), 2 * y)


def test_masked_lanes_take_their_fill_and_are_otherwise_undefined():
    x = block(BF16)
    result = run("masked", x, dtype=BF16).flatten()
    assert torch.equal(result[1:], x.flatten()[1:] + 1) and (ON_GPU or result[0].isnan())


def test_float_bool_and_loop_bound_arguments():
    x = block()
    torch.testing.assert_close(run("scalars", x), x + 1.5)


def test_it_takes_the_portable_branches_whatever_is_in_the_machine(backend, launched):
    backend("interpret")
    assert ops.softplus(torch.zeros(1)).item() == pytest.approx(math.log(2)) and launched == ["softplus_forward"]
