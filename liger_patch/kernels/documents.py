"""Documents and padding within a row, for the kernels that look back along it."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.launcher import cdiv, launch

ROWS, BLOCK = 4, 1024
# For a kernel that takes `starts_of`: the arguments that change with the length, as far as it has them.
UNSPECIALISED = {"do_not_specialize": ["length", "splits", "rows_apart", "tokens_apart"],
                 "do_not_specialize_on_alignment": ["starts"]}


def starts_of(starts: Tensor | None) -> tuple[Any, int, int]:
    """`starts` `[B,S]` says at which token of its row each token's document starts. None is one document a row."""
    return (None, 0, 0) if starts is None else (starts, starts.stride(0), starts.stride(1))


@triton.jit
def start_of(
    starts: tl.tensor, rows_apart: tl.tensor, tokens_apart: tl.tensor, row: tl.tensor, token: tl.tensor
) -> tl.tensor:
    """Padding on the left names a start that is still to come, and counts as a document of one token."""
    if starts is None:
        start = token * 0
    else:
        start = tl.minimum(tl.load(starts + row.to(tl.int64) * rows_apart + token * tokens_apart), token)
    return start


@triton.jit(do_not_specialize=["count", "length", "rows_apart"], do_not_specialize_on_alignment=["ranges"])
def clear_padding(
    matrix: tl.tensor, ranges: tl.tensor, rows_apart: tl.tensor, count: tl.tensor, length: tl.tensor, width: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    places = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside, token = places < count, places % length
    given = ranges + (places // length).to(tl.int64) * rows_apart + 2 * token
    padding = inside & ((tl.load(given, inside, other=0) > token) | (tl.load(given + 1, inside, other=0) <= token))
    if tl.max(padding.to(tl.int32)):
        for first in range(0, width, BLOCK):
            columns = first + tl.arange(0, BLOCK)[None, :]
            tl.store(matrix + places.to(tl.int64)[:, None] * width + columns, 0, padding[:, None] & (columns < width))


def zero_padding(matrix: Tensor, ranges: Tensor) -> None:
    """Clear the rows of the tokens that lie outside their own `ranges` `[B,S,2]`. The others are not touched."""
    launch(clear_padding, cdiv(len(matrix), ROWS), matrix.device, matrix, ranges, ranges.stride(0), len(matrix),
           ranges.shape[1], matrix.shape[1], ROWS, BLOCK)
