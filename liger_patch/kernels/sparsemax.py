"""Sparsemax without a sort.

The threshold starts at max - 1 and becomes (the sum of the entries above it - 1) / their count, until that count
stops falling. This is Newton's method on a convex, piecewise linear function, so it ends exactly.

The threshold is held as a coarse part, on a grid of 2^-12, plus a fine one, and entries are summed relative to the
first. That resolves thousands of near-ties, and keeps the sums of 16-bit inputs exact, so true ties stay ties.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.indices import as_index, is_long
from liger_patch.kernels.launcher import cdiv, launch, opaque
from liger_patch.kernels.rows import along, group_tile, in_group
from liger_patch.kernels.tiles import ROW_RULES, RowTile, row_tile


@triton.jit
def _load(x: tl.tuple, group: tl.tensor, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    values = tl.load(in_group(x, group, rows, columns), inside, other=-float("inf")).to(tl.float32)
    return tl.where(values == values, values, float("inf"))  # so that a NaN reaches the maximum


@triton.jit
def _shift(values: tl.tensor) -> tl.tensor:
    top = tl.max(values, 1)[:, None]
    return tl.where(top == -float("inf"), 0, top)


@triton.jit
def _excess(z: tl.tensor, coarse: tl.tensor, fine: tl.tensor) -> tl.tensor:
    return tl.maximum(z - coarse - fine, 0)


@triton.jit
def _above(z: tl.tensor, coarse: tl.tensor, fine: tl.tensor) -> tl.tuple:
    kept = z - coarse > fine
    return tl.where(kept, z - coarse, 0), kept.to(tl.int32)


@triton.jit
def _step(coarse: tl.tensor, total: tl.tensor, size: tl.tensor) -> tl.tuple:
    rise = tl.where(size > 0, tl.div_rn(total - 1, size.to(tl.float32)), 0)
    on_grid = tl.floor(rise * 4096) * (1 / 4096)
    return coarse + on_grid, rise - on_grid


@triton.jit
def _solve(z: tl.tensor, coarse: tl.tensor, fine: tl.tensor) -> tl.tuple:
    size = tl.full(coarse.shape, 2**31 - 1, tl.int32)
    falling = 1
    while falling > 0:
        values, kept = _above(z, coarse, fine)
        new_size = tl.sum(kept, 1)[:, None]
        coarse, fine = _step(coarse, tl.sum(values, 1)[:, None], new_size)
        falling = tl.max((new_size < size).to(tl.int32))
        size = tl.minimum(size, new_size)
    return coarse, fine, size


@triton.jit
def _store(pointers: tl.tensor, excess: tl.tensor, shift: tl.tensor, inside: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.float16:  # the backward pass reads the support from the output
        excess = tl.where(excess > 0, tl.maximum(excess, 2.0**-24), 0)
    tl.store(pointers, tl.where(shift == float("inf"), float("nan"), excess), inside)


@triton.jit(do_not_specialize=["count"])
def sparsemax_forward(
    out: tl.tuple, x: tl.tuple, count: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    group, rows = group_tile(tl.program_id(0), count, ROWS)
    columns = tl.arange(0, BLOCK)
    inside = (rows < count)[:, None] & (columns < width)[None, :]
    values = _load(x, group, rows, columns, inside)
    coarse, fine = tl.full([ROWS, 1], -1, tl.float32), tl.zeros([ROWS, 1], tl.float32)
    if BLOCK >= 1024:
        # Any part of a row has a threshold no higher than the whole row's, and its local maxima usually have the same.
        peaks = tl.max(tl.reshape(values, [ROWS, 8, BLOCK // 8]), 1)
        shift = _shift(peaks)
        coarse, fine, _ = _solve(peaks - shift, coarse, fine)
    else:
        shift = _shift(values)
    z = values - shift
    coarse, fine, _ = _solve(z, coarse, fine)
    _store(in_group(out, group, rows, columns), _excess(z, coarse, fine), shift, inside)


@triton.jit(do_not_specialize=["count"])
def sparsemax_wide_forward(
    out: tl.tuple, x: tl.tuple, count: tl.tensor, width: tl.tensor,
    LONG: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    group, rows = group_tile(tl.program_id(0), count, ROWS)
    real, width = (rows < count)[:, None], as_index(width, LONG)
    peaks = tl.full([ROWS, BLOCK], -float("inf"), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        peaks = tl.maximum(peaks, _load(x, group, rows, columns, real & (columns < width)[None, :]))
    shift = _shift(peaks)
    coarse, fine, size = _solve(peaks - shift, tl.full([ROWS, 1], -1, tl.float32), tl.zeros([ROWS, 1], tl.float32))
    # Each pass writes the result for the threshold so far, and checks it. Where no two entries of the support share
    # a column of `peaks`, the first pass is the last. The limit is for an entry that rounding tosses to and fro.
    passes_left, size = 64, as_index(size, LONG)
    while passes_left > 0:
        totals, sizes = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.int32)
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            inside = real & (columns < width)[None, :]
            z = _load(x, group, rows, columns, inside) - shift
            _store(in_group(out, group, rows, columns), _excess(z, coarse, fine), shift, inside)
            values, kept = _above(z, coarse, fine)
            totals, sizes = totals + values, sizes + kept
        total, new_size = tl.sum(totals, 1)[:, None], tl.sum(as_index(sizes, LONG), 1)[:, None]
        unsettled = (new_size != size) | ((new_size > 0) & (tl.abs(total - new_size * fine - 1) > 1e-5))
        passes_left = (passes_left - 1) * tl.max(unsettled.to(tl.int32))
        coarse, fine = _step(coarse, total, new_size)
        size = new_size


@triton.jit
def _on_support(
    dy: tl.tuple, y: tl.tuple, group: tl.tensor, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor
) -> tl.tuple:
    weights = tl.load(in_group(y, group, rows, columns), inside, other=0).to(tl.float32)
    upstream = tl.load(in_group(dy, group, rows, columns), inside, other=0).to(tl.float32)
    return tl.where(weights != 0, upstream + 0 * weights, 0), weights != 0  # the product carries a NaN row along


@triton.jit(do_not_specialize=["count"])
def sparsemax_backward(
    dx: tl.tuple, dy: tl.tuple, y: tl.tuple, count: tl.tensor, width: tl.tensor,
    WIDE: tl.constexpr, LONG: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """On the support, the incoming gradient less its mean there; zero elsewhere."""
    group, rows = group_tile(tl.program_id(0), count, ROWS)
    real, first, width = (rows < count)[:, None], tl.arange(0, BLOCK), as_index(width, LONG)
    upstream, support = _on_support(dy, y, group, rows, first, real & (first < width)[None, :])
    totals, sizes = upstream, support.to(tl.int32)
    if WIDE:
        for start in range(BLOCK, width, BLOCK):
            values, kept = _on_support(dy, y, group, rows, start + first, real & (start + first < width)[None, :])
            totals, sizes = totals + values, sizes + kept.to(tl.int32)
    mean = (tl.sum(totals, 1) / tl.sum(as_index(sizes, LONG), 1))[:, None]
    tl.store(in_group(dx, group, rows, first), tl.where(support, upstream - mean, 0), real & (first < width)[None, :])
    if WIDE:
        for start in range(BLOCK, width, BLOCK):
            inside = real & (start + first < width)[None, :]
            values, kept = _on_support(dy, y, group, rows, start + first, inside)
            tl.store(in_group(dx, group, rows, start + first), tl.where(kept, values - mean, 0), inside)


def _wide_tile(width: int, device: torch.device) -> RowTile:
    # Solving on the peaks must stay cheap beside a pass over the row.
    return row_tile("sparsemax_wide", max(4096, width // 4), device)


@opaque(lambda x, dim, dtype: x.new_empty(x.shape, dtype=dtype))
def forward(x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    out, width = x.new_empty(x.shape, dtype=dtype), x.shape[dim]
    groups, count, views = along(dim, out, x)
    wide = width > ROW_RULES["sparsemax"].widest
    tile = _wide_tile(width, x.device) if wide else row_tile("sparsemax", width, x.device)
    launch(sparsemax_wide_forward if wide else sparsemax_forward, groups * cdiv(count, tile.rows), x.device, *views,
           count, width, *((is_long(width),) if wide else ()), **tile.options)
    return out


@opaque(lambda dy, y, dim, dtype: y.new_empty(y.shape, dtype=dtype))
def backward(dy: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    dx, width = y.new_empty(y.shape, dtype=dtype), y.shape[dim]
    groups, count, views = along(dim, dx, dy, y)
    wide = width > ROW_RULES["sparsemax_backward"].widest
    tile = _wide_tile(width, y.device) if wide else row_tile("sparsemax_backward", width, y.device)
    launch(sparsemax_backward, groups * cdiv(count, tile.rows), y.device, *views, count, width, wide, is_long(width),
           **tile.options)
    return dx
