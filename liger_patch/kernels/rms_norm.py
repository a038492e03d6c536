"""RMSNorm over the last dimension."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.column_sums import sum_rows
from liger_patch.kernels.indices import tiles_over
from liger_patch.kernels.launcher import cdiv, launch, opaque, strided
from liger_patch.kernels.math import let_next_kernel_start
from liger_patch.kernels.rows import at, empty_rows_like, matrices
from liger_patch.kernels.tiles import row_tile, walk

NormSettings = tuple[float, float, bool]  # eps, offset, cast_first


@triton.jit
def _gain(weight: tl.tuple, columns: tl.tensor, width: tl.tensor, offset: tl.tensor) -> tl.tensor:
    gain = tl.load(weight[0] + columns.to(tl.int64) * weight[1], columns < width, other=0)
    return (gain.to(tl.float32) + offset)[None, :]


@triton.jit
def normalised(
    rows: tl.tensor, weight: tl.tuple, columns: tl.tensor, width: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    CAST_FIRST: tl.constexpr,
) -> tl.tensor:
    values = rows.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / width + eps)[:, None]
    if weight is not None:
        if CAST_FIRST:
            values = values.to(rows.dtype).to(tl.float32)
        values *= _gain(weight, columns, width, offset)
    return values


@triton.jit(do_not_specialize=["count"])
def rms_norm_forward(
    out: tl.tuple, x: tl.tuple, weight: tl.tuple, count: tl.tensor, width: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    CAST_FIRST: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    inside = (rows < count)[:, None] & (columns < width)[None, :]
    values = tl.load(at(x, rows, columns), inside, other=0)
    tl.store(at(out, rows, columns), normalised(values, weight, columns, width, eps, offset, CAST_FIRST), inside)


@triton.jit(do_not_specialize=["count"])
def rms_norm_backward(
    dx: tl.tuple, dy: tl.tuple, x: tl.tuple, addend: tl.tuple, y: tl.tuple, weight: tl.tuple,
    partial_dweight: tl.tensor, count: tl.tensor, width: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    CAST_FIRST: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:
    let_next_kernel_start()
    columns = tl.arange(0, BLOCK)
    gain = 1.0
    if weight is not None:
        gain = _gain(weight, columns, width, offset)
    dweight = tl.zeros([ROWS, BLOCK], tl.float32)
    for tile in tl.range(tl.program_id(0), tiles_over(count, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)
        inside = (rows < count)[:, None] & (columns < width)[None, :]
        values = tl.load(at(x, rows, columns), inside, other=0).to(tl.float32)
        upstream = tl.load(at(dy, rows, columns), inside, other=0).to(tl.float32)
        # The scale is rebuilt, not saved: the row is in registers anyway. Rows past the end must not give 0 * inf.
        scale = tl.where(rows < count, tl.rsqrt(tl.sum(values * values, 1) / width + eps), 0)[:, None]
        normed, dnormed = values * scale, upstream * gain
        along_row = tl.sum(dnormed * normed, 1)[:, None] / width
        gradient = (dnormed - normed * along_row) * scale
        if addend is not None:
            gradient += tl.load(at(addend, rows, columns), inside, other=0).to(tl.float32)
        tl.store(at(dx, rows, columns), gradient, inside)
        if CAST_FIRST:
            normed = normed.to(x[0].dtype.element_ty).to(tl.float32)
        if y is not None:
            tl.store(at(y, rows, columns), normed * gain, inside)
        if partial_dweight is not None:
            dweight += upstream * normed
    if partial_dweight is not None:
        tl.store(partial_dweight + tl.program_id(0) * width + columns, tl.sum(dweight, 0), columns < width)


def _output(x: Tensor, weight: Tensor | None, eps: float, offset: float, cast_first: bool) -> Tensor:
    promoted = cast_first and weight is not None and weight.dtype != x.dtype
    return empty_rows_like(x, torch.float32 if promoted else x.dtype)


@opaque(_output)
def forward(x: Tensor, weight: Tensor | None, eps: float, offset: float, cast_first: bool) -> Tensor:
    return forward_into(_output(x, weight, eps, offset, cast_first), x, weight, (eps, offset, cast_first))


def forward_into(out: Tensor, x: Tensor, weight: Tensor | None, norm: NormSettings) -> Tensor:
    width = x.shape[-1]
    count, tile = x.numel() // width, row_tile("rms_norm", width, x.device)
    launch(rms_norm_forward, cdiv(count, tile.rows), x.device, *matrices(out, x), strided(weight), count, width, *norm,
           **tile.options)
    return out


def _gradients(dy: Tensor, x: Tensor, weight: Tensor | None, train_weight: bool, *_: object) -> list[Tensor]:
    return [empty_rows_like(x), *([weight.new_empty(weight.shape)] if weight is not None and train_weight else [])]


@opaque(_gradients)
def backward(
    dy: Tensor, x: Tensor, weight: Tensor | None, train_weight: bool, eps: float, offset: float, cast_first: bool
) -> list[Tensor]:
    """The gradient of `x`, and that of the weight if it trains."""
    dx = empty_rows_like(x)
    dweight = backward_into(dx, dy, x, weight, train_weight, (eps, offset, cast_first))
    return [dx] if dweight is None else [dx, dweight]


def backward_into(
    dx: Tensor, dy: Tensor, x: Tensor, weight: Tensor | None, train_weight: bool, norm: NormSettings,
    addend: Tensor | None = None, y: Tensor | None = None,
) -> Tensor | None:
    """Write the gradient of `x` plus `addend`, and the forward pass's result again into `y`. Returns the weight's."""
    width, device = x.shape[-1], x.device
    count, tile = x.numel() // width, row_tile("rms_norm_backward", width, device)
    read = dy.element_size() + x.element_size() + (0 if addend is None else addend.element_size())
    programs, stages = walk(tile, cdiv(count, tile.rows), read, device)
    partial = x.new_empty(programs, width, dtype=torch.float32) if train_weight else None
    launch(rms_norm_backward, programs, device, *matrices(dx, dy, x), strided(addend), strided(y), strided(weight),
           partial, count, width, *norm, STAGES=stages, **tile.options)
    return None if partial is None or weight is None else sum_rows(partial, weight.dtype)
