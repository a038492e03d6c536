"""Copying a matrix's rows by an index, and the gradient of that: a sum in a fixed order, without atomics."""

import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.launcher import cdiv, launch, power_of_two, strided

MOST_COLUMNS = 1024  # of one program: 16 bytes a thread


@triton.jit(do_not_specialize_on_alignment=["index", "starts"])
def gather_rows(
    out: tl.tuple, x: tl.tuple, index: tl.tensor, starts: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    PARTS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row, columns = tl.program_id(0).to(tl.int64) // PARTS, tl.program_id(0) % PARTS * BLOCK + tl.arange(0, BLOCK)
    if starts is None:
        total = tl.load(x[0] + tl.load(index + row).to(tl.int64) * x[1] + columns * x[2], columns < WIDTH)
    else:
        total = tl.zeros([BLOCK], tl.float32)
        for place in range(tl.load(starts + row), tl.load(starts + row + 1)):
            source = x[0] + tl.load(index + place).to(tl.int64) * x[1]
            total += tl.load(source + columns * x[2], columns < WIDTH, other=0).to(tl.float32)
    tl.store(out[0] + row * out[1] + columns * out[2], total, columns < WIDTH)


def rows_into(out: Tensor, x: Tensor, index: Tensor, starts: Tensor | None) -> Tensor:
    """`out[i] = x[index[i]]`, or with `starts` the sum of `x[index[starts[i]:starts[i + 1]]]`."""
    rows, width = out.shape
    block = min(power_of_two(width), MOST_COLUMNS)
    launch(gather_rows, rows * cdiv(width, block), x.device, strided(out), strided(x), index, starts, width, block)
    return out
