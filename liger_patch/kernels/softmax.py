"""Softmax: one program holds a row that fits, and several programs share a row that does not."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch import hardware
from liger_patch.kernels.indices import as_index, is_long
from liger_patch.kernels.launcher import cdiv, launch, opaque, overlapping
from liger_patch.kernels.math import LOWEST, exp, wait_for_previous_kernel
from liger_patch.kernels.rows import along, group_tile, in_group
from liger_patch.kernels.tiles import ROW_RULES, row_tile

MOST_SPLITS = tl.constexpr(32)


@triton.jit(do_not_specialize=["count"])
def softmax_forward(
    out: tl.tuple, x: tl.tuple, count: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    group, rows = group_tile(tl.program_id(0), count, ROWS)
    columns = tl.arange(0, BLOCK)
    inside = (rows < count)[:, None] & (columns < width)[None, :]
    values = tl.load(in_group(x, group, rows, columns), inside, other=-float("inf")).to(tl.float32)
    values = exp(values - tl.max(values, 1)[:, None])
    tl.store(in_group(out, group, rows, columns), values * (1 / tl.sum(values, 1))[:, None], inside)


@triton.jit(do_not_specialize=["count"])
def softmax_backward(
    dx: tl.tuple, dy: tl.tuple, y: tl.tuple, count: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    group, rows = group_tile(tl.program_id(0), count, ROWS)
    columns = tl.arange(0, BLOCK)
    inside = (rows < count)[:, None] & (columns < width)[None, :]
    weights = tl.load(in_group(y, group, rows, columns), inside, other=0).to(tl.float32)
    product = weights * tl.load(in_group(dy, group, rows, columns), inside, other=0).to(tl.float32)
    tl.store(in_group(dx, group, rows, columns), product - weights * tl.sum(product, 1)[:, None], inside)


@triton.jit
def _row(x: tl.tuple, row: tl.tensor, count: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return x[0] + row // count * x[1] + row % count * x[2] + columns.to(tl.int64) * x[3]


@triton.jit
def _block(
    x: tl.tuple, dy: tl.tuple, row: tl.tensor, count: tl.tensor, columns: tl.tensor, width: tl.tensor
) -> tl.tuple:
    """A block of `x` and one of `dy`, as they are stored; the forward pass has no `dy` and gets `x` twice."""
    values = tl.load(_row(x, row, count, columns), columns < width, other=-float("inf") if dy is None else 0)
    return values, values if dy is None else tl.load(_row(dy, row, count, columns), columns < width, other=0)


@triton.jit
def _publish_summary(
    board: tl.tensor, x: tl.tuple, dy: tl.tuple, row: tl.tensor, split: tl.tensor, count: tl.tensor, width: tl.tensor,
    blocks: tl.tensor, BLOCK: tl.constexpr,
) -> tl.tuple:
    """One split's maximum and sum of exponentials, taken online; in the backward pass, its sum of y * dy.

    Returns the split's first block, which it reads last.
    """
    top, total = tl.full([], LOWEST, tl.float32), tl.zeros([], tl.float32)
    values = tl.zeros([BLOCK], x[0].dtype.element_ty)
    upstream = values if dy is None else tl.zeros([BLOCK], dy[0].dtype.element_ty)
    for block in range(blocks):
        columns = ((split + 1) * blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
        values, upstream = _block(x, dy, row, count, columns, width)
        if dy is None:
            new_top = tl.maximum(top, tl.max(values.to(tl.float32)))
            total = total * exp(top - new_top) + tl.sum(exp(values.to(tl.float32) - new_top))
            top = new_top
        else:
            total += tl.sum(values.to(tl.float32) * upstream.to(tl.float32))
    tl.store(board + split, top.to(tl.int32, bitcast=True))
    tl.store(board + MOST_SPLITS + split, total.to(tl.int32, bitcast=True))
    return values, upstream


@triton.jit
def _finish(
    values: tl.tensor, upstream: tl.tensor, top: tl.tensor, total: tl.tensor, FORWARD: tl.constexpr
) -> tl.tensor:
    values = values.to(tl.float32)
    return exp(values - top) * (1 / total) if FORWARD else values * (upstream.to(tl.float32) - total)


@triton.jit(do_not_specialize=["count", "splits", "patience"])
def softmax_wide(
    out: tl.tuple, x: tl.tuple, dy: tl.tuple, boards: tl.tensor, count: tl.tensor, width: tl.tensor,
    splits: tl.tensor, blocks: tl.tensor, patience: tl.tensor, LONG: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """The forward pass or, given `dy` and the saved output as `x`, the backward pass.

    A row's programs exchange their summaries within the launch, so that each still has its split at hand to finish;
    two launches would read the tensor from memory twice.
    """
    wait_for_previous_kernel()
    row, split = (tl.program_id(0) // splits).to(tl.int64), tl.program_id(0) % splits
    board, blocks = boards + row * (3 * MOST_SPLITS), as_index(blocks, LONG)
    values, upstream = _publish_summary(board, x, dy, row, split, count, width, blocks, BLOCK)
    arrived = tl.atomic_add(board + 2 * MOST_SPLITS, 1) + 1
    while (arrived < splits) & (patience > 0):
        arrived = tl.atomic_add(board + 2 * MOST_SPLITS, 0, sem="acquire")
        patience -= 1
    if arrived < splits:
        # Nothing promises that the others are running, so do their part rather than wait for ever. The bits are equal.
        for other in range(splits):
            _publish_summary(board, x, dy, row, tl.cast(other, tl.int32), count, width, blocks, BLOCK)
        values, upstream = _block(x, dy, row, count, split * blocks * BLOCK + tl.arange(0, BLOCK), width)
        tl.debug_barrier()
    each = tl.arange(0, MOST_SPLITS)
    tops = tl.where(each < splits, tl.load(board + each, volatile=True).to(tl.float32, bitcast=True), LOWEST)
    totals = tl.load(board + MOST_SPLITS + each, volatile=True).to(tl.float32, bitcast=True)
    top = tl.max(tops)
    total = tl.sum(totals * exp(tops - top))
    columns = split * blocks * BLOCK + tl.arange(0, BLOCK)
    tl.store(_row(out, row, count, columns), _finish(values, upstream, top, total, dy is None), columns < width)
    for block in range(1, blocks):
        columns = (split * blocks + block) * BLOCK + tl.arange(0, BLOCK)
        values, upstream = _block(x, dy, row, count, columns, width)
        tl.store(_row(out, row, count, columns), _finish(values, upstream, top, total, dy is None), columns < width)


def _launch(dim: int, out: Tensor, x: Tensor, dy: Tensor | None) -> Tensor:
    width = x.shape[dim]
    groups, count, views = along(dim, out, x) if dy is None else along(dim, out, dy, x)
    if width <= ROW_RULES["softmax"].widest:
        tile = row_tile("softmax", width, x.device)
        kernel = softmax_forward if dy is None else softmax_backward
        launch(kernel, groups * cdiv(count, tile.rows), x.device, *views, count, width, **tile.options)
        return out
    tile, gpu = row_tile("softmax_wide", width, x.device), hardware.of(x.device)
    blocks = cdiv(width, tile.block * min(MOST_SPLITS.value, gpu.processors))
    splits = cdiv(width, tile.block * blocks)
    boards = x.new_zeros(groups * count, 3 * MOST_SPLITS.value, dtype=torch.int32)
    patience = 0 if x.is_cpu else 1000 * blocks  # the interpreter runs one program at a time
    launch(softmax_wide, groups * count * splits, x.device, views[0], views[-1], None if dy is None else views[1],
           boards, count, width, splits, blocks, patience, is_long(width), tile.block, num_warps=tile.warps,
           **overlapping(x.device))
    return out


@opaque(lambda x, dim, dtype: x.new_empty(x.shape, dtype=dtype))
def forward(x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return _launch(dim, x.new_empty(x.shape, dtype=dtype), x, None)


@opaque(lambda dy, y, dim, dtype: y.new_empty(y.shape, dtype=dtype))
def backward(dy: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return _launch(dim, y.new_empty(y.shape, dtype=dtype), y, dy)
