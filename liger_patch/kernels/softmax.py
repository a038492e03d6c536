"""Softmax: one program holds a row that fits, and several programs share a row that does not."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch import hardware
from liger_patch.kernels.launcher import cdiv, launch, opaque
from liger_patch.kernels.math import LOWEST, exp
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
def _load(x: tl.tuple, row: tl.tensor, count: tl.tensor, columns: tl.tensor, width: tl.tensor, fill: tl.constexpr) -> tl.tensor:
    pointers = x[0] + row // count * x[1] + row % count * x[2] + columns * x[3]
    return tl.load(pointers, columns < width, other=fill).to(tl.float32)


@triton.jit
def _publish_summary(
    board: tl.tensor, x: tl.tuple, dy: tl.tuple, row: tl.tensor, split: tl.tensor, count: tl.tensor, width: tl.tensor,
    blocks: tl.tensor, BLOCK: tl.constexpr,
) -> None:
    """One split's maximum and sum of exponentials, taken online; in the backward pass, its sum of y * dy."""
    top, total = tl.full([], LOWEST, tl.float32), tl.zeros([], tl.float32)
    for block in range(blocks):
        columns = (split * blocks + block).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        if dy is None:
            values = _load(x, row, count, columns, width, -float("inf"))
            new_top = tl.maximum(top, tl.max(values))
            total = total * exp(top - new_top) + tl.sum(exp(values - new_top))
            top = new_top
        else:
            total += tl.sum(_load(x, row, count, columns, width, 0) * _load(dy, row, count, columns, width, 0))
    tl.store(board + split, top.to(tl.int32, bitcast=True))
    tl.store(board + MOST_SPLITS + split, total.to(tl.int32, bitcast=True))


@triton.jit(do_not_specialize=["count", "splits", "blocks", "patience"])
def softmax_wide(
    out: tl.tuple, x: tl.tuple, dy: tl.tuple, boards: tl.tensor, count: tl.tensor, width: tl.tensor,
    splits: tl.tensor, blocks: tl.tensor, patience: tl.tensor, BLOCK: tl.constexpr,
) -> None:
    """The forward pass or, given `dy` and the saved output as `x`, the backward pass.

    A row's programs exchange their summaries within the launch, so that the second read finds each split still in
    the L2 cache; two launches would read the tensor from memory twice.
    """
    row, split = (tl.program_id(0) // splits).to(tl.int64), tl.program_id(0) % splits
    board = boards + row * (3 * MOST_SPLITS)
    _publish_summary(board, x, dy, row, split, count, width, blocks, BLOCK)
    arrived = tl.atomic_add(board + 2 * MOST_SPLITS, 1) + 1
    while (arrived < splits) & (patience > 0):
        arrived = tl.atomic_add(board + 2 * MOST_SPLITS, 0, sem="acquire")
        patience -= 1
    if arrived < splits:
        # Nothing promises that the others are running, so do their part rather than wait for ever. The bits are equal.
        for other in range(splits):
            _publish_summary(board, x, dy, row, tl.cast(other, tl.int32), count, width, blocks, BLOCK)
        tl.debug_barrier()
    each = tl.arange(0, MOST_SPLITS)
    tops = tl.where(each < splits, tl.load(board + each, volatile=True).to(tl.float32, bitcast=True), LOWEST)
    totals = tl.load(board + MOST_SPLITS + each, volatile=True).to(tl.float32, bitcast=True)
    top = tl.max(tops)
    total = tl.sum(totals * exp(tops - top))
    for block in range(blocks):
        columns = (split * blocks + block).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        values = _load(x, row, count, columns, width, 0)
        if dy is None:
            values = exp(values - top) * (1 / total)
        else:
            values *= _load(dy, row, count, columns, width, 0) - total
        tl.store(out[0] + row // count * out[1] + row % count * out[2] + columns * out[3], values, columns < width)


def _launch(dim: int, out: Tensor, x: Tensor, dy: Tensor | None) -> Tensor:
    width, rule = x.shape[dim], "softmax" if dy is None else "softmax_backward"
    groups, count, views = along(dim, out, x) if dy is None else along(dim, out, dy, x)
    if width <= ROW_RULES[rule].widest:
        tile = row_tile(rule, width, x.device)
        kernel = softmax_forward if dy is None else softmax_backward
        launch(kernel, groups * cdiv(count, tile.rows), x.device, *views, count, width, **tile.options)
        return out
    tile, gpu = row_tile("softmax_wide", width, x.device), hardware.of(x.device)
    blocks = cdiv(width, tile.block * min(MOST_SPLITS.value, gpu.processors))
    splits = cdiv(width, tile.block * blocks)
    boards = x.new_zeros(groups * count, 3 * MOST_SPLITS.value, dtype=torch.int32)
    patience = 0 if x.is_cpu else 1000 * blocks  # the interpreter runs one program at a time
    launch(softmax_wide, groups * count * splits, x.device, views[0], views[-1], None if dy is None else views[1],
           boards, count, width, splits, blocks, patience, tile.block, num_warps=tile.warps)
    return out


@opaque(lambda x, dim, dtype: x.new_empty(x.shape, dtype=dtype))
def forward(x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return _launch(dim, x.new_empty(x.shape, dtype=dtype), x, None)


@opaque(lambda dy, y, dim, dtype: y.new_empty(y.shape, dtype=dtype))
def backward(dy: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return _launch(dim, y.new_empty(y.shape, dtype=dtype), y, dy)
