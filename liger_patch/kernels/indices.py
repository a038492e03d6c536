"""Counting and ordering tiles. Addresses are 64-bit, and the indices that lead to them 32-bit where that is enough."""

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


@triton.jit
def product_tile(
    index: tl.tensor, down: tl.tensor, across: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """A matmul tile's first row and column. Going down 16 tiles before going across keeps both operands in L2."""
    first = index // (16 * across) * 16
    within, together = index - first * across, tl.minimum(down - first, 16)
    return (first + within % together) * ROWS, within // together * COLUMNS
