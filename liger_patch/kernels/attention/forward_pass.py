"""Flash attention's forward pass: a program takes a tile of queries through the keys that it sees."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.attention.common import (
    HEADS_TOGETHER,
    LENGTHS,
    band,
    key_range,
    key_tiles,
    load_tile,
    loadable,
    place,
    product,
    real_keys,
    scores_of,
    store_tile,
    streamed,
)
from liger_patch.kernels.launcher import cdiv, launch, nowhere, opaque, strided
from liger_patch.kernels.math import LOG2E, LOWEST, exp2
from liger_patch.kernels.tiles import attention_tile, padded_head


@triton.jit
def start_softmax(sink: tl.tensor) -> tl.tuple:
    """The running maximum and sum of rows that have seen only their sink, which is -inf where there is none."""
    top = tl.maximum(sink * LOG2E, LOWEST)
    return top, tl.where(sink == -float("inf"), 0, 1 + 0 * sink)  # the product keeps a NaN


@triton.jit
def extend_softmax(
    mixed: tl.tensor, top: tl.tensor, total: tl.tensor, scores: tl.tensor, factor: tl.tensor, values: tl.tensor
) -> tl.tuple:
    """One step of the online softmax: fold a tile of scores and its values into the running result."""
    new_top = tl.maximum(top, tl.max(scores, 1) * factor)
    weights = exp2(scores * factor - new_top[:, None])
    fade = exp2(top - new_top)
    return product(weights, values, mixed * fade[:, None]), new_top, total * fade + tl.sum(weights, 1)


@triton.jit
def finish_softmax(mixed: tl.tensor, top: tl.tensor, total: tl.tensor) -> tl.tuple:
    """The output and the base-2 log-sum-exp: zero and -inf for a row that saw nothing."""
    return mixed * tl.where(total == 0, 0, 1 / total)[:, None], top + tl.log2(total)


@triton.jit(do_not_specialize=[*LENGTHS, "ranges_apart"], do_not_specialize_on_alignment=["lse"])
def attention_forward(
    out: tl.tuple, lse: tl.tensor, q: tl.tuple, k: tl.tuple, v: tl.tuple, sinks: tl.tuple, ranges: tl.tuple,
    ranges_apart: tl.tensor, key_mask: tl.tuple, scale: tl.tensor, softcap: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, behind: tl.tensor, ahead: tl.tensor, rows: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """`ranges_apart` is the batch stride of `ranges`, or -1 if there are none: one binary serves every prompt."""
    tiles = tl.cdiv(queries, QUERIES)
    row, rank = place(rows, tiles, HEADS_TOGETHER)
    batch, head, start = row // HEADS, row % HEADS, (tiles - 1 - rank) * QUERIES
    query = start + tl.arange(0, QUERIES)
    q_tile = load_tile(q, batch, head, start, queries, QUERIES, SIZE, PADDED)
    lo, hi = key_range(None, batch, query, queries, keys, behind, ahead)
    if ranges_apart >= 0:
        lo, hi = key_range((ranges[0], ranges_apart, ranges[1], ranges[2]), batch, query, queries, keys, behind, ahead)
    first, whole_first, whole_end, end = key_tiles(lo, hi, query < queries, keys, KEYS)

    sink = tl.full([QUERIES], -float("inf"), tl.float32)
    if sinks is not None:
        sink = tl.zeros([QUERIES], tl.float32) + tl.load(sinks[0] + head.to(tl.int64) * sinks[1]).to(tl.float32)
    top, total = start_softmax(sink)
    mixed = tl.zeros([QUERIES, PADDED], tl.float32)
    for tile in range(first, end):
        k_tile = load_tile(k, batch, head // GROUP, tile * KEYS, keys, KEYS, SIZE, PADDED)
        v_tile = load_tile(v, batch, head // GROUP, tile * KEYS, keys, KEYS, SIZE, PADDED)
        scores, factor = scores_of(q_tile, k_tile, scale, softcap)
        key = tile * KEYS + tl.arange(0, KEYS)
        if (tile < whole_first) | (tile >= whole_end):
            scores = tl.where((key[None, :] >= lo[:, None]) & (key[None, :] < hi[:, None]), scores, -float("inf"))
        if key_mask is not None:
            scores = tl.where(real_keys(key_mask, batch, key, keys)[None, :], scores, -float("inf"))
        mixed, top, total = extend_softmax(mixed, top, total, scores, factor, v_tile)

    mixed, log_total = finish_softmax(mixed, top, total)
    store_tile(out, batch, head, start, queries, mixed, SIZE)
    tl.store(lse + row.to(tl.int64) * queries + query, log_total, query < queries)


def _outputs(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    # Tokens outermost, which is the order that the output projection reads.
    batch, heads, queries, size = q.shape
    strides = (queries * heads * size, size, heads * size, 1)
    return q.new_empty_strided(q.shape, strides), q.new_empty(batch, heads, queries, dtype=torch.float32)


@opaque(_outputs)
def forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ranges: Tensor | None, key_mask: Tensor | None,
    scale: float, causal: bool, window: int | None, softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """The output and each query's base-2 log-sum-exp."""
    (out, lse), (q, k, v) = _outputs(q), map(loadable, (q, k, v))
    (batch, heads, queries, size), keys, tile = q.shape, k.shape[2], attention_tile("forward", q)
    apart, *steps = (-1, 2, 1) if ranges is None else ranges.stride()
    bounds = nowhere(torch.int32, q.device) if ranges is None else ranges
    launch(attention_forward, batch * heads * cdiv(queries, tile.queries), q.device, strided(out), lse,
           strided(q), streamed(k, tile.keys), streamed(v, tile.keys),
           strided(sinks), (bounds, *steps), apart, strided(key_mask), scale, softcap,
           queries, keys, *band(queries, keys, causal, window), batch * heads,
           heads, heads // k.shape[1], size, padded_head(size), **tile.options)
    return out, lse
