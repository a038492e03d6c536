"""LayerNorm over the last dimension. The variance is taken from the centred row, so a large mean costs no accuracy."""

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


@triton.jit
def _load_vector(vector: tl.tuple, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(vector[0] + columns.to(tl.int64) * vector[1], columns < width, other=0).to(tl.float32)[None, :]


@triton.jit
def _centred(values: tl.tensor, inside: tl.tensor, width: tl.tensor) -> tl.tensor:
    """The second round removes the rounding of the first mean, which is all that a constant row would be left with."""
    values = tl.where(inside, values - (tl.sum(values, 1) / width)[:, None], 0)
    return tl.where(inside, values - (tl.sum(values, 1) / width)[:, None], 0)


@triton.jit(do_not_specialize=["count"])
def layer_norm_forward(
    out: tl.tuple, x: tl.tuple, weight: tl.tuple, bias: tl.tuple, count: tl.tensor, width: tl.tensor, eps: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    inside = (rows < count)[:, None] & (columns < width)[None, :]
    values = _centred(tl.load(at(x, rows, columns), inside, other=0).to(tl.float32), inside, width)
    values *= tl.rsqrt(tl.sum(values * values, 1) / width + eps)[:, None]
    if weight is not None:
        values *= _load_vector(weight, columns, width)
    if bias is not None:
        values += _load_vector(bias, columns, width)
    tl.store(at(out, rows, columns), values, inside)


@triton.jit(do_not_specialize=["count"])
def layer_norm_backward(
    dx: tl.tuple, dy: tl.tuple, x: tl.tuple, weight: tl.tuple, partial_dweight: tl.tensor, partial_dbias: tl.tensor,
    count: tl.tensor, width: tl.tensor, eps: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:
    let_next_kernel_start()
    columns = tl.arange(0, BLOCK)
    gain = 1.0
    if weight is not None:
        gain = _load_vector(weight, columns, width)
    dweight, dbias = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    for tile in tl.range(tl.program_id(0), tiles_over(count, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)
        inside = (rows < count)[:, None] & (columns < width)[None, :]
        values = _centred(tl.load(at(x, rows, columns), inside, other=0).to(tl.float32), inside, width)
        upstream = tl.load(at(dy, rows, columns), inside, other=0).to(tl.float32)
        # The mean and the scale are rebuilt, not saved. Rows past the end must not give 0 * inf.
        scale = tl.where(rows < count, tl.rsqrt(tl.sum(values * values, 1) / width + eps), 0)[:, None]
        normed, dnormed = values * scale, upstream * gain
        mean, along_row = tl.sum(dnormed, 1)[:, None] / width, tl.sum(dnormed * normed, 1)[:, None] / width
        tl.store(at(dx, rows, columns), (dnormed - mean - normed * along_row) * scale, inside)
        if partial_dweight is not None:
            dweight += upstream * normed
        if partial_dbias is not None:
            dbias += upstream
    if partial_dweight is not None:
        tl.store(partial_dweight + tl.program_id(0) * width + columns, tl.sum(dweight, 0), columns < width)
    if partial_dbias is not None:
        tl.store(partial_dbias + tl.program_id(0) * width + columns, tl.sum(dbias, 0), columns < width)


def _output(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    return empty_rows_like(x, dtype)


@opaque(_output)
def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    out, width = empty_rows_like(x, dtype), x.shape[-1]
    count, tile = x.numel() // width, row_tile("layer_norm", width, x.device)
    launch(layer_norm_forward, cdiv(count, tile.rows), x.device, *matrices(out, x), strided(weight), strided(bias),
           count, width, eps, **tile.options)
    return out


def _gradients(dy: Tensor, x: Tensor, weight: Tensor | None, eps: float, *dtypes: torch.dtype | None) -> list[Tensor]:
    return [empty_rows_like(x), *(x.new_empty(x.shape[-1], dtype=dtype) for dtype in dtypes if dtype is not None)]


@opaque(_gradients)
def backward(
    dy: Tensor, x: Tensor, weight: Tensor | None, eps: float,
    dweight_dtype: torch.dtype | None, dbias_dtype: torch.dtype | None,
) -> list[Tensor]:
    """The gradient of `x`, then those of the weight and the bias that are asked for by a dtype."""
    dx, width, device, dtypes = empty_rows_like(x), x.shape[-1], x.device, (dweight_dtype, dbias_dtype)
    count, tile = x.numel() // width, row_tile("layer_norm_backward", width, device)
    programs, stages = walk(tile, cdiv(count, tile.rows), dy.element_size() + x.element_size(), device)
    partials = [None if dtype is None else x.new_empty(programs, width, dtype=torch.float32) for dtype in dtypes]
    launch(layer_norm_backward, programs, device, *matrices(dx, dy, x), strided(weight), *partials, count, width, eps,
           STAGES=stages, **tile.options)
    pairs = zip(partials, dtypes, strict=True)
    return [dx, *(sum_rows(partial, dtype) for partial, dtype in pairs if partial is not None and dtype is not None)]
