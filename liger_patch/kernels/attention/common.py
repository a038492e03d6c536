"""What the attention kernels share: tile loads, scores, and the mask.

Every mask is a range of keys `[lo, hi)` for each query. It is the overlap of a band around the query's own position
(causal, window) with optional explicit ranges (documents, padding). A tile outside all of its queries' ranges is
skipped, and one inside all of them is not masked.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_cuda

from liger_patch import hardware
from liger_patch.kernels.math import LOG2E, rough_tanh, tanh
from liger_patch.kernels.rows import Descriptor
from liger_patch.kernels.tiles import padded_head

LENGTHS = ["queries", "keys", "behind", "ahead", "rows"]  # arguments that must not cause a recompilation
# Programs go through this many heads at a time, longest first: short ones fill the tail, and the L2 cache is shared.
HEADS_TOGETHER = tl.constexpr(32)


def band(queries: int, keys: int, causal: bool, window: int | None) -> tuple[int, int]:
    """How many keys behind and ahead of its own position a query may see."""
    reach = queries + keys if window is None else min(window - 1, queries + keys)
    return reach, 0 if causal else reach


def loadable(x: Tensor) -> Tensor:
    """`x`, or a copy if its heads cannot be loaded 16 bytes at a time.

    The kernels read each tile many times, so the copy pays. It is also needed: for an expanded operand, Triton 3.6
    has made warp-group products that fault on an H100.
    """
    batch, head, row, column = x.stride()
    if column == 1 and (x.shape[3] % 16 or not (batch | head | row | x.data_ptr()) % 16):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def streamed(x: Tensor, rows: int) -> Any:
    """`[B,H,S,D]` as `load_tile` takes it inside a loop: through Hopper's copy engine where that can address it."""
    gpu, strides = hardware.of(x.device), x.stride()
    addressable = x.numel() and strides[3] == 1 and 0 not in strides and (strides[0] | strides[1] | strides[2]) % 8 == 0
    if gpu.arch == 90 and gpu.vendor == "nvidia" and x.element_size() == 2 and addressable and x.data_ptr() % 16 == 0:
        return Descriptor(x, x.shape, strides, [1, 1, rows, padded_head(x.shape[3])])
    return x, *strides


@triton.jit
def _pointers(
    x: tl.tuple, batch: tl.tensor, head: tl.tensor, start: tl.tensor, length: tl.tensor,
    ROWS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> tl.tuple:
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    corner = x[0] + tl.cast(batch, tl.int64) * x[1] + tl.cast(head, tl.int64) * x[2] + tl.cast(start, tl.int64) * x[3]
    inside = rows < length - start
    if SIZE < PADDED:
        inside = inside & (columns < SIZE)
    return corner + (rows.to(tl.int64) * x[3] + columns.to(tl.int64) * x[4]), inside


@triton.jit
def load_tile(
    x: tl.tuple, batch: tl.tensor, head: tl.tensor, start: tl.tensor, length: tl.tensor,
    ROWS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> tl.tensor:
    if isinstance(x, tl.tensor_descriptor):
        tile = tl.reshape(x.load([batch, head, start, 0]), [ROWS, PADDED])
    else:
        pointers, inside = _pointers(x, batch, head, start, length, ROWS, SIZE, PADDED)
        tile = tl.load(pointers, inside, other=0)
    return tile


@triton.jit
def store_tile(
    x: tl.tuple, batch: tl.tensor, head: tl.tensor, start: tl.tensor, length: tl.tensor, tile: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    pointers, inside = _pointers(x, batch, head, start, length, tile.shape[0], SIZE, tile.shape[1])
    tl.store(pointers, tile.to(x[0].dtype.element_ty), inside)


@triton.jit
def place(rows: tl.tensor, tiles: tl.tensor, TOGETHER: tl.constexpr) -> tl.tuple:
    """This program's row, which is `batch * heads + head`, and its rank among the row's tiles."""
    first = tl.program_id(0) // (TOGETHER * tiles) * TOGETHER
    within, together = tl.program_id(0) - first * tiles, tl.minimum(TOGETHER, rows - first)
    return first + within % together, within // together


@triton.jit
def key_range(
    ranges: tl.tuple, batch: tl.tensor, query: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    behind: tl.tensor, ahead: tl.tensor,
) -> tl.tuple:
    own = query + (keys - queries)
    lo, hi = tl.maximum(own - behind, 0), tl.minimum(own + ahead + 1, keys)
    if ranges is not None:
        given = ranges[0] + batch.to(tl.int64) * ranges[1] + query * ranges[2]
        lo = tl.maximum(lo, tl.load(given, query < queries, other=0))
        hi = tl.minimum(hi, tl.load(given + ranges[3], query < queries, other=0))
    return lo, hi


@triton.jit
def key_tiles(lo: tl.tensor, hi: tl.tensor, real: tl.tensor, keys: tl.tensor, KEYS: tl.constexpr) -> tl.tuple:
    """Four bounds on a tile of queries' key tiles: the outer pair holds all it sees, the inner those with no mask."""
    sees = real & (lo < hi)
    first = tl.min(tl.where(sees, lo, keys)) // KEYS
    end = tl.maximum(tl.cdiv(tl.max(tl.where(sees, hi, 0)), KEYS), first)
    whole_first = tl.minimum(tl.maximum(tl.cdiv(tl.max(tl.where(real, tl.minimum(lo, keys), 0)), KEYS), first), end)
    whole_end = tl.minimum(tl.maximum(tl.min(tl.where(real, hi, keys)) // KEYS, whole_first), end)
    return first, whole_first, whole_end, end


@triton.jit
def real_keys(key_mask: tl.tuple, batch: tl.tensor, key: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return tl.load(key_mask[0] + batch.to(tl.int64) * key_mask[1] + key * key_mask[2], key < keys, other=0) != 0


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    # Triton's default for fp32 is TF32, which keeps 10 bits. Six bf16 products keep all 23, at 3 to 5 times the speed
    # of plain multiply-adds.
    return tl.dot(a.to(b.dtype), b, total, input_precision="bf16x6" if b.dtype == tl.float32 and is_cuda() else "ieee")


@triton.jit
def scores_of(a: tl.tensor, b: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tuple:
    """Raw scores, and the factor that makes them base-2 logits; the factor then folds into the exponent's FMA."""
    scores = product(a, tl.trans(b), None)
    factor = scale * LOG2E
    if softcap is not None:
        scores *= scale / softcap
        scores = tanh(scores) if a.dtype == tl.float32 else rough_tanh(scores)
        factor = softcap * LOG2E
    return scores, factor
