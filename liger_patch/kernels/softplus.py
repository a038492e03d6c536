"""Softplus in base e and base 2, and the gated-delta decay gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_cuda

from liger_patch.kernels.column_sums import sum_rows
from liger_patch.kernels.indices import tiles_over
from liger_patch.kernels.launcher import cdiv, launch, opaque, strided
from liger_patch.kernels.math import LN2, LOG2E, approximate, exp, exp2, sigmoid
from liger_patch.kernels.rows import at, element_tile, empty_rows_like, launch_elementwise, matrices
from liger_patch.kernels.tiles import row_tile, walk


@triton.jit
def _log2_of_one_plus(e: tl.tensor) -> tl.tensor:
    if is_cuda():  # noqa: SIM108
        direct = approximate("lg2.approx.ftz.f32", 1 + e)
    else:
        direct = tl.log2(1 + e)
    # Adding 1 rounds a small e away, so the series of log(1 + e) serves there.
    series = e * (LOG2E + e * (-LOG2E / 2 + e * (LOG2E / 3 + e * (-LOG2E / 4 + e * (LOG2E / 5)))))
    return tl.where(e < 0.0625, series, direct)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """`log(1 + e^x)` in fp32; `x` itself above 20."""
    x = x.to(tl.float32)
    return tl.where(x > 20, x, LN2 * _log2_of_one_plus(exp(x)))


@triton.jit
def softplus2(x: tl.tensor) -> tl.tensor:
    """`log2(1 + 2^x)` in fp32; `x` itself above 15."""
    x = x.to(tl.float32)
    return tl.where(x > 15, x, _log2_of_one_plus(exp2(x)))


@triton.jit(do_not_specialize=["count"])
def softplus_forward(
    out: tl.tuple, x: tl.tuple, count: tl.tensor, width: tl.tensor,
    BASE_TWO: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    rows, columns, inside = element_tile(count, width, ROWS, BLOCK)
    values = tl.load(at(x, rows, columns), inside)
    tl.store(at(out, rows, columns), softplus2(values) if BASE_TWO else softplus(values), inside)


@triton.jit(do_not_specialize=["count"])
def softplus_backward(
    dx: tl.tuple, dy: tl.tuple, x: tl.tuple, count: tl.tensor, width: tl.tensor,
    BASE_TWO: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    rows, columns, inside = element_tile(count, width, ROWS, BLOCK)
    values = tl.load(at(x, rows, columns), inside).to(tl.float32)
    upstream = tl.load(at(dy, rows, columns), inside).to(tl.float32)
    # In base e the sigmoid has rounded to 1 before x is passed through.
    slope = tl.where(values > 15, 1, sigmoid(values * LN2)) if BASE_TWO else sigmoid(values)
    tl.store(at(dx, rows, columns), upstream * slope, inside)


@triton.jit
def _gate_parameters(a_log: tl.tuple, dt_bias: tl.tuple, columns: tl.tensor, width: tl.tensor) -> tl.tuple:
    rate = -exp(tl.load(a_log[0] + columns * a_log[1], columns < width, other=0).to(tl.float32))
    bias = tl.load(dt_bias[0] + columns * dt_bias[1], columns < width, other=0).to(tl.float32)
    return rate[None, :], bias[None, :]


@triton.jit(do_not_specialize=["count"])
def softplus_gate_forward(
    out: tl.tuple, a: tl.tuple, count: tl.tensor, width: tl.tensor, a_log: tl.tuple, dt_bias: tl.tuple,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    rows, columns, inside = element_tile(count, width, ROWS, BLOCK)
    rate, bias = _gate_parameters(a_log, dt_bias, columns, width)
    values = tl.load(at(a, rows, columns), inside).to(tl.float32) + bias
    tl.store(at(out, rows, columns), rate * softplus(values), inside)


@triton.jit(do_not_specialize=["count", "walkers"])
def softplus_gate_backward(
    da: tl.tuple, dy: tl.tuple, a: tl.tuple, count: tl.tensor, width: tl.tensor, a_log: tl.tuple, dt_bias: tl.tuple,
    partial: tl.tensor, walkers: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:
    walker = tl.program_id(0) % walkers
    columns = (tl.program_id(0) // walkers).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rate, bias = _gate_parameters(a_log, dt_bias, columns, width)
    da_log, dbias = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    for tile in tl.range(walker, tiles_over(count, ROWS), walkers, num_stages=STAGES):
        rows = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)
        inside = (rows < count)[:, None] & (columns < width)[None, :]
        values = tl.load(at(a, rows, columns), inside, other=0).to(tl.float32) + bias
        upstream = tl.load(at(dy, rows, columns), inside, other=0) * rate
        gradient = upstream * sigmoid(values)
        tl.store(at(da, rows, columns), gradient, inside)
        da_log += upstream * softplus(values)
        dbias += gradient
    mine = partial + walker.to(tl.int64) * 2 * width + columns
    tl.store(mine, tl.sum(da_log, 0), columns < width)
    tl.store(mine + width, tl.sum(dbias, 0), columns < width)


@opaque(lambda x, base_two: empty_rows_like(x))
def forward(x: Tensor, base_two: bool) -> Tensor:
    out = empty_rows_like(x)
    launch_elementwise(softplus_forward, "softplus", (out, x), base_two)
    return out


@opaque(lambda dy, x, base_two: empty_rows_like(x))
def backward(dy: Tensor, x: Tensor, base_two: bool) -> Tensor:
    dx = empty_rows_like(x)
    launch_elementwise(softplus_backward, "softplus", (dx, dy, x), base_two)
    return dx


@opaque(lambda a, *_: empty_rows_like(a, torch.float32))
def gate_forward(a: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    out = empty_rows_like(a, torch.float32)
    launch_elementwise(softplus_gate_forward, "softplus", (out, a), strided(a_log), strided(dt_bias))
    return out


@opaque(lambda dy, a, *_: (empty_rows_like(a), dy.new_empty(2, a.shape[-1])))
def gate_backward(dy: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of `a`, and those of `a_log` and `dt_bias` stacked in fp32."""
    da, width = empty_rows_like(a), a.shape[-1]
    count, tile = a.numel() // width, row_tile("softplus_gate_backward", width, a.device)
    walkers, stages = walk(tile, cdiv(count, tile.rows), a.element_size() + 4, a.device)
    partial = dy.new_empty(walkers, 2 * width)
    launch(softplus_gate_backward, walkers * cdiv(width, tile.block), a.device, *matrices(da, dy, a), count, width,
           strided(a_log), strided(dt_bias), partial, walkers, STAGES=stages, **tile.options)
    return da, sum_rows(partial, torch.float32).view(2, width)
