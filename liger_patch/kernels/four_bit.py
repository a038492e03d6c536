"""4-bit weights in bitsandbytes' format: two codes a byte, the first in the high half, and a scale for each block."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.launcher import cdiv, launch

NESTED_BLOCK = tl.constexpr(256)  # scales that share a scale of their own
ELEMENTS = 4096  # of one program, and the largest block


@triton.jit
def four_bit_dequantise(
    out: tl.tensor, packed: tl.tensor, values: tl.tensor, scales: tl.tensor, scale_values: tl.tensor,
    outer_scales: tl.tensor, offset: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    scale = tl.load(scales + block, block * BLOCK < COUNT, other=0)
    if scale_values is not None:
        outer = tl.load(outer_scales + block // NESTED_BLOCK, block * BLOCK < COUNT, other=0)
        # Rounded before the offset is added, as bitsandbytes' two launches do. A plain product would be fused.
        scale = tl.fma(tl.load(scale_values + scale.to(tl.int32)), outer, tl.zeros_like(outer)) + tl.load(offset)
    pair = block[:, None] * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
    codes = tl.load(packed + pair, pair < (COUNT + 1) // 2, other=0).to(tl.int32)
    both = tl.join(tl.load(values + (codes >> 4)), tl.load(values + (codes & 15)))
    index = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(out + index, tl.reshape(both, [BLOCKS, BLOCK]) * scale[:, None], index < COUNT)


def dequantise_into(out: Tensor, block: int, parts: Sequence[Tensor]) -> Tensor:
    """`parts` are the codes, their 16 values and the scales. Nested scales add their values, scales and offset."""
    launch(four_bit_dequantise, cdiv(out.numel(), ELEMENTS), out.device, out, *parts, *[None] * (6 - len(parts)),
           out.numel(), block, ELEMENTS // block)
    return out
