"""Counts near 2^31. Addresses are always 64-bit, but the indices that lead to them are 32-bit where that is enough."""

import triton
import triton.language as tl

MOST_PROGRAMS = 2**31 - 1
# Triton widens an argument only from 2^31, while an index runs past its count by up to 32 tiles.
MOST_IN_32_BITS = 2**31 - 2**20


def is_long(count: int) -> bool:
    """Whether indices up to `count` need 64 bits. Kernels take the answer as `LONG`."""
    return count > MOST_IN_32_BITS


@triton.jit
def as_index(value: tl.tensor, LONG: tl.constexpr) -> tl.tensor:
    return tl.cast(value, tl.int64) if LONG else value


@triton.jit
def tiles_over(count: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """`tl.cdiv` for a count above 0, without the sum that overflows just below 2^31."""
    return (count - 1) // TILE + 1
