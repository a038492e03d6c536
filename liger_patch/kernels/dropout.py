"""Dropout whose mask is drawn again from its seed, so that none is stored."""

import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.launcher import cdiv, launch
from liger_patch.kernels.tiles import row_tile


@triton.jit(do_not_specialize=["count", "stream", "first", "least"])
def dropout_apply(
    out: tl.tensor, x: tl.tensor, seed: tl.tensor, count: tl.tensor, stream: tl.tensor, first: tl.tensor,
    least: tl.tensor, scale: tl.tensor, ADD: tl.constexpr, EIGHTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    # One Philox block has 16 bits for each of eight neighbours.
    eight = tl.program_id(0).to(tl.int64) * (BLOCK // 8) + tl.arange(0, BLOCK // 8)
    a, b, c, d = tl.randint4x(tl.load(seed) + stream, first + eight)
    words = tl.join(tl.join(a, b), tl.join(c, d))
    bits = tl.reshape(tl.join(words & 0xFFFF, (words >> 16) & 0xFFFF), [BLOCK]).to(tl.int32)
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < (count.to(tl.int64) * 8 if EIGHTS else count)  # whole eights can be loaded at once
    values = tl.where(bits >= least, tl.load(x + index, inside).to(tl.float32) * scale, 0)
    if ADD:
        values += tl.load(out + index, inside).to(tl.float32)
    tl.store(out + index, values, inside)


def apply(out: Tensor, x: Tensor, seed: Tensor, stream: int, share: float, add: bool, first_row: int = 0) -> Tensor:
    """`out = dropout(x, share)`, or `out +=` that, for contiguous tensors. Each `stream` of a seed has its own mask.

    `first_row`, a multiple of eight, is where `x` starts within the matrix that the mask is for.
    """
    count, tile, least = x.numel(), row_tile("dropout", 1, x.device), round(share * 2**16)
    eights, scale = x.shape[-1] % 8 == 0, 2**16 / max(1, 2**16 - least)
    launch(dropout_apply, cdiv(count, tile.rows), x.device, out, x, seed, count // 8 if eights else count, stream,
           first_row * x.shape[-1] // 8, least, scale, add, eights, tile.rows, num_warps=tile.warps)
    return out
