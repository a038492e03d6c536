"""The last step of a parameter's gradient: adding up what each program gathered, in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.indices import as_index, is_long
from liger_patch.kernels.launcher import cdiv, launch, overlapping
from liger_patch.kernels.math import wait_for_previous_kernel

ROWS, BLOCK = 256, 16


@triton.jit(do_not_specialize=["count"])
def column_sums(
    out: tl.tensor, partial: tl.tensor, count: tl.tensor, width: tl.tensor,
    LONG: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    columns = as_index(tl.program_id(0), LONG) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, count, ROWS):
        rows = start + tl.arange(0, ROWS)[:, None].to(tl.int64)
        inside = (rows < count) & (columns < width)[None, :]
        total += tl.load(partial + rows * width + columns[None, :], inside, other=0)
    tl.store(out + columns, tl.sum(total, 0), columns < width)


def sum_rows(partial: Tensor, dtype: torch.dtype) -> Tensor:
    """`partial.sum(0).to(dtype)` for a contiguous matrix, for which torch takes about 14 us."""
    (count, width), device = partial.shape, partial.device
    out = partial.new_empty(width, dtype=dtype)
    launch(column_sums, cdiv(width, BLOCK), device, out, partial, count, width, is_long(width), ROWS, BLOCK,
           **overlapping(device))
    return out
