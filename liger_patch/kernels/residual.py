"""The residual add of a decoder layer, with the norms on either side of it. Matrices are contiguous."""

import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.launcher import cdiv, launch, overlapping, strided
from liger_patch.kernels.math import let_next_kernel_start, prefetch, wait_for_previous_kernel
from liger_patch.kernels.rms_norm import NormSettings, normalised
from liger_patch.kernels.tiles import row_tile


@triton.jit(do_not_specialize=["count"])
def residual_add(
    total: tl.tensor, normed: tl.tensor, x: tl.tensor, update: tl.tensor, update_weight: tl.tuple,
    weight: tl.tuple, gain: tl.tensor, count: tl.tensor, width: tl.tensor, scale: tl.tensor, update_eps: tl.tensor,
    eps: tl.tensor, offset: tl.tensor, CAST_FIRST: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    if tl.program_id(0) == 0:  # thousands of programs that ask for the same lines would queue for them
        lines = tl.minimum(tl.arange(0, (BLOCK + 63) // 64) * 64, width - 1)
        if update_weight is not None:
            prefetch(update_weight[0] + lines * update_weight[1])
        if weight is not None:
            prefetch(weight[0] + lines * weight[1])
    wait_for_previous_kernel()
    let_next_kernel_start()
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    inside, places = (rows < count)[:, None] & (columns < width)[None, :], rows[:, None] * width + columns[None, :]
    residual, values = tl.load(x + places, inside, other=0), tl.load(update + places, inside, other=0)
    if update_weight is not None:
        values = normalised(values, update_weight, columns, width, update_eps, offset, CAST_FIRST)
    if scale is not None:
        values = values.to(tl.float32) * scale
    values = residual.to(tl.float32) + values.to(tl.float32)
    if gain is not None:
        values *= tl.load(gain).to(tl.float32)
    residual = values.to(total.dtype.element_ty)  # before the norm, which then sees what its backward pass will read
    tl.store(total + places, residual, inside)
    if normed is not None:
        tl.store(normed + places, normalised(residual, weight, columns, width, eps, offset, CAST_FIRST), inside)


def add(
    total: Tensor, x: Tensor, update: Tensor, scale: float, update_weight: Tensor | None, update_eps: float,
    normed: Tensor | None, weight: Tensor | None, norm: NormSettings, gain: Tensor | None = None,
) -> None:
    """Write `total = x + scale * update`, the update normalised first if it has a weight, and `normed` if given.

    A `gain` is one number, which multiplies the total.
    """
    count, width = x.shape
    tile = row_tile("rms_norm", width, x.device)
    launch(residual_add, cdiv(count, tile.rows), x.device, total, normed, x, update, strided(update_weight),
           strided(weight), gain, count, width, None if scale == 1 else scale, update_eps, *norm, **tile.options,
           **overlapping(x.device))
