"""The head's product with the softmax in its epilogue, for Hopper. No further kernel passes over the logits.

A tile cannot know its rows' largest logit, so it takes its exponentials relative to the label's. They are the logits'
gradient but for one factor a row, which the caller applies to something smaller. bf16 has the range for that unless a
row's loss is huge. Two more launches then start over from the largest logits; they are always queued, and return at
once in the usual case, so that the host need not wait to find out.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch import hardware
from liger_patch.kernels.indices import product_tile
from liger_patch.kernels.launcher import cdiv, launch
from liger_patch.kernels.math import LOG2E, exp2
from liger_patch.kernels.rows import Descriptor

LEAST_LOGITS = 2e8  # on fewer, the host takes longer over the added launches than the GPU saves
LARGEST_TOTAL = 2.0**50  # a loss of 35. Past that, the row's factor would take small gradients out of bf16's range.
ROWS, COLUMNS, DEPTH = 128, 256, 64


@triton.jit
def head_label_logits(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, labels: tl.tensor, hidden: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row, total = tl.program_id(0).to(tl.int64), tl.zeros([BLOCK], tl.float32)
    label = tl.load(labels + row)
    for start in range(0, hidden, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inputs = tl.load(x + row * hidden + columns, columns < hidden, other=0).to(tl.float32)
        total += inputs * tl.load(weight + label * hidden + columns, columns < hidden, other=0).to(tl.float32)
    tl.store(out + row, tl.sum(total))


@triton.jit(do_not_specialize=["count"])
def head_exponentials(
    out: tl.tensor, partials: tl.tensor, x: tl.tensor, weight: tl.tensor, labels: tl.tensor, shifts: tl.tensor,
    wanted: tl.tensor, count: tl.tensor, classes: tl.tensor, hidden: tl.tensor,
    PROGRAMS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:
    """`exp(logits - shifts)` with a zero at the label, and each tile's sums. Without `out`, each tile's maxima."""
    down, across = tl.cdiv(count, ROWS), tl.cdiv(classes, COLUMNS)
    for tile in tl.range(tl.program_id(0), down * across * tl.load(wanted).to(tl.int32), PROGRAMS, flatten=True):
        row, column = product_tile(tile, down, across, ROWS, COLUMNS)
        logits = tl.zeros([ROWS, COLUMNS], tl.float32)
        for depth in range(0, hidden, DEPTH):
            logits = tl.dot(x.load([row, depth]), weight.load([column, depth]).T, logits)
        rows, columns = row + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
        mine, is_class = partials + column // COLUMNS * count + rows, columns < classes - column
        if out is None:
            tl.store(mine, tl.max(tl.where(is_class, logits, -float("inf")), 1), rows < count)
        else:
            label = tl.load(labels + rows, rows < count, other=0).to(tl.int32) - column
            shift = tl.load(shifts + rows, rows < count, other=0) * LOG2E
            values = tl.where(is_class & (columns != label[:, None]), exp2(logits * LOG2E - shift[:, None]), 0)
            tl.store(mine, tl.sum(values, 1), rows < count)
            halves = tl.reshape(values.to(tl.bfloat16), [ROWS, 2, COLUMNS // 2])  # which fit in shared memory
            left, right = tl.split(tl.permute(halves, [0, 2, 1]))
            out.store([row, column], left)
            out.store([row, column + COLUMNS // 2], right)


def suits(weight: Tensor, rows: int) -> bool:
    gpu = hardware.of(weight.device)
    return (
        (gpu.vendor, gpu.arch) == ("nvidia", 90)
        and weight.dtype == torch.bfloat16
        and LEAST_LOGITS <= rows * len(weight) < 2**31  # more have never been tried
        and weight.shape[1] % DEPTH == 0
        and weight.is_contiguous()
        and weight.data_ptr() % 16 == 0
    )


def to_gradient(out: Tensor, x: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' losses, and the totals by which the rows of `out` must be divided to be the logits' gradient."""
    (count, hidden), classes, device = x.shape, len(weight), x.device
    picked, programs = x.new_empty(count, dtype=torch.float32), hardware.of(device).processors
    partials = picked.new_empty(cdiv(classes, COLUMNS), count)
    operands = [Descriptor(y, y.shape, (hidden, 1), [rows, DEPTH]) for y, rows in ((x, ROWS), (weight, COLUMNS))]
    tiles = Descriptor(out, out.shape, out.stride(), [ROWS, COLUMNS // 2])

    def multiply(into: Descriptor | None, shifts: Tensor, wanted: Tensor) -> Tensor:
        launch(head_exponentials, programs, device, into, partials, *operands, labels, shifts, wanted,
               count, classes, hidden, programs, ROWS, COLUMNS, DEPTH, num_warps=8, num_stages=3)
        return partials

    launch(head_label_logits, count, device, picked, x, weight, labels, hidden, 1024)
    again = (multiply(tiles, picked, x.new_ones(1, dtype=torch.bool)).sum(0) > LARGEST_TOTAL).any()
    shifts = multiply(None, picked, again).amax(0).where(again, picked)
    others, below = multiply(tiles, shifts, again).sum(0), picked - shifts
    out.scatter_(1, labels[:, None], others.neg().to(out.dtype)[:, None])
    totals = others + below.exp()
    return totals.log() - below, totals
