"""Flash attention's backward pass: one kernel owns tiles of dq, another tiles of dk and dv.

Both rebuild the weights. That is seven products where a single kernel with atomic adds needs five, and in return the
result has the same bits every time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch import hardware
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
from liger_patch.kernels.launcher import cdiv, launch, opaque, strided
from liger_patch.kernels.math import exp2
from liger_patch.kernels.rows import empty_rows_like
from liger_patch.kernels.tiles import attention_tile, padded_head

# The per-query statistics are padded to this, the most queries in any tile, so that they load without a mask.
ALIGNMENT = tl.constexpr(128)


@triton.jit
def _score_gradient(weights: tl.tensor, centred: tl.tensor, scores: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    gradient = weights * centred
    if softcap is not None:
        gradient *= 1 - scores * scores
    return gradient


@triton.jit(do_not_specialize=LENGTHS, do_not_specialize_on_alignment=["lse"])
def attention_dq(
    dq: tl.tuple, statistics: tl.tensor, dout: tl.tuple, out: tl.tuple, lse: tl.tensor,
    q: tl.tuple, k: tl.tuple, v: tl.tuple, ranges: tl.tuple, key_mask: tl.tuple, scale: tl.tensor, softcap: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, behind: tl.tensor, ahead: tl.tensor, rows: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    aligned = tl.cdiv(queries, ALIGNMENT) * ALIGNMENT
    row, rank = place(rows, aligned // QUERIES, HEADS_TOGETHER)
    batch, head, start = row // HEADS, row % HEADS, (aligned // QUERIES - 1 - rank) * QUERIES
    query = start + tl.arange(0, QUERIES)
    q_tile = load_tile(q, batch, head, start, queries, QUERIES, SIZE, PADDED)
    upstream = load_tile(dout, batch, head, start, queries, QUERIES, SIZE, PADDED)
    output = load_tile(out, batch, head, start, queries, QUERIES, SIZE, PADDED)
    if output.dtype == tl.float32:
        # Rounded before they are added. Fused into the sum, they would leave each lane another last bit, and the
        # lanes then write their copies to one place. Products of 16-bit values are exact either way.
        mean = tl.sum(tl.fma(upstream, output, tl.zeros_like(output)), 1)
    else:
        mean = tl.sum(upstream.to(tl.float32) * output.to(tl.float32), 1)
    # An infinite log-sum-exp gives zero weights to the queries that saw nothing and to those past the end.
    log_total = tl.load(lse + row.to(tl.int64) * queries + query, query < queries, other=-float("inf"))
    log_total = tl.where(log_total == -float("inf"), float("inf"), log_total)
    mine = statistics + row.to(tl.int64) * 2 * aligned + query
    tl.store(mine, log_total)
    tl.store(mine + aligned, mean)

    lo, hi = key_range(ranges, batch, query, queries, keys, behind, ahead)
    first, whole_first, whole_end, end = key_tiles(lo, hi, query < queries, keys, KEYS)
    gradient = tl.zeros([QUERIES, PADDED], tl.float32)
    for tile in range(first, end):
        k_tile = load_tile(k, batch, head // GROUP, tile * KEYS, keys, KEYS, SIZE, PADDED)
        v_tile = load_tile(v, batch, head // GROUP, tile * KEYS, keys, KEYS, SIZE, PADDED)
        scores, factor = scores_of(q_tile, k_tile, scale, softcap)
        dweights = product(upstream, tl.trans(v_tile), None)
        weights = exp2(scores * factor - log_total[:, None])
        key = tile * KEYS + tl.arange(0, KEYS)
        if (tile < whole_first) | (tile >= whole_end):
            weights = tl.where((key[None, :] >= lo[:, None]) & (key[None, :] < hi[:, None]), weights, 0)
        if key_mask is not None:
            weights = tl.where(real_keys(key_mask, batch, key, keys)[None, :], weights, 0)
        gradient = product(_score_gradient(weights, dweights - mean[:, None], scores, softcap), k_tile, gradient)
    store_tile(dq, batch, head, start, queries, gradient * scale, SIZE)


@triton.jit(do_not_specialize=LENGTHS[:-1])
def attention_query_tiles(
    bounds: tl.tensor, ranges: tl.tuple, queries: tl.tensor, keys: tl.tensor, behind: tl.tensor, ahead: tl.tensor,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """`key_tiles` the other way round: for each tile of keys, four bounds on the tiles of queries that see it."""
    batch, start = tl.program_id(0) // tl.cdiv(keys, KEYS), tl.program_id(0) % tl.cdiv(keys, KEYS) * KEYS
    zeros = tl.zeros([BLOCK], tl.int32)
    first, whole_first, whole_end, end, whole = zeros + queries, zeros + queries, zeros, zeros, zeros
    for offset in range(0, queries, BLOCK):
        query = offset + tl.arange(0, BLOCK)
        lo, hi = key_range(ranges, batch, query, queries, keys, behind, ahead)
        some = (query < queries) & (tl.maximum(lo, start) < tl.minimum(hi, start + KEYS))
        every = some & (lo <= start) & (hi >= start + KEYS)
        first, end = tl.where(some, tl.minimum(first, query), first), tl.where(some, query + 1, end)
        whole_first = tl.where(every, tl.minimum(whole_first, query), whole_first)
        whole_end = tl.where(every, query + 1, whole_end)
        whole += every.to(tl.int32)
    unbroken = tl.sum(whole) == tl.max(whole_end) - tl.min(whole_first)
    first_tile = tl.min(first) // QUERIES
    end_tile = tl.maximum(tl.cdiv(tl.max(end), QUERIES), first_tile)
    whole_first_tile = tl.where(unbroken, tl.cdiv(tl.min(whole_first), QUERIES), end_tile)
    mine = bounds + tl.program_id(0) * 4
    tl.store(mine, first_tile)
    tl.store(mine + 1, whole_first_tile)
    tl.store(mine + 2, tl.max(whole_end) // QUERIES)
    tl.store(mine + 3, end_tile)


@triton.jit(do_not_specialize=LENGTHS)
def attention_dkv(
    dk: tl.tuple, dv: tl.tuple, statistics: tl.tensor, bounds: tl.tensor, dout: tl.tuple,
    q: tl.tuple, k: tl.tuple, v: tl.tuple, ranges: tl.tuple, key_mask: tl.tuple, scale: tl.tensor, softcap: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, behind: tl.tensor, ahead: tl.tensor, rows: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, SHARE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """Sums over `SHARE` query heads of one group. Scores are transposed here, so that keys run down the rows."""
    tiles, aligned = tl.cdiv(keys, KEYS), tl.cdiv(queries, ALIGNMENT) * ALIGNMENT
    row, rank = place(rows, tiles, (HEADS_TOGETHER + SHARE - 1) // SHARE)
    batch, part, start = row // (HEADS // SHARE), row % (HEADS // SHARE), rank * KEYS
    key = start + tl.arange(0, KEYS)
    k_tile = load_tile(k, batch, part * SHARE // GROUP, start, keys, KEYS, SIZE, PADDED)
    if dk is not None:
        v_tile = load_tile(v, batch, part * SHARE // GROUP, start, keys, KEYS, SIZE, PADDED)
    if bounds is not None:
        mine = bounds + (batch * tiles + rank) * 4
        first, whole_first, whole_end, end = tl.load(mine), tl.load(mine + 1), tl.load(mine + 2), tl.load(mine + 3)
    else:
        level = start - (keys - queries)  # the query that sits at the tile's first key
        first = tl.maximum(level - ahead, 0) // QUERIES
        whole_first = tl.cdiv(tl.maximum(level + KEYS - 1 - ahead, 0), QUERIES)
        whole_end = tl.maximum(level + behind + 1, 0) // QUERIES
        end = tl.cdiv(tl.minimum(tl.maximum(level + KEYS + behind, 0), queries), QUERIES)

    k_gradient, v_gradient = tl.zeros([KEYS, PADDED], tl.float32), tl.zeros([KEYS, PADDED], tl.float32)
    for turn in range(first * SHARE, end * SHARE):
        tile, head = turn // SHARE, part * SHARE + turn % SHARE
        query = tile * QUERIES + tl.arange(0, QUERIES)
        q_tile = load_tile(q, batch, head, tile * QUERIES, queries, QUERIES, SIZE, PADDED)
        upstream = load_tile(dout, batch, head, tile * QUERIES, queries, QUERIES, SIZE, PADDED)
        theirs = statistics + (batch * HEADS + head).to(tl.int64) * 2 * aligned + query
        log_total = tl.load(theirs)
        scores, factor = scores_of(k_tile, q_tile, scale, softcap)
        if dk is not None:
            mean = tl.load(theirs + aligned)
            dweights = product(v_tile, tl.trans(upstream), None)
        weights = exp2(scores * factor - log_total[None, :])
        if (tile < whole_first) | (tile >= whole_end):
            lo, hi = key_range(ranges, batch, query[None, :], queries, keys, behind, ahead)
            weights = tl.where((key[:, None] >= lo) & (key[:, None] < hi), weights, 0)
        if dv is not None:
            v_gradient = product(weights, upstream, v_gradient)
        if dk is not None:
            dscores = _score_gradient(weights, dweights - mean[None, :], scores, softcap)
            k_gradient = product(dscores, q_tile, k_gradient)

    if key_mask is not None:  # keys do not mix, so a masked one can be dropped at the end
        real = real_keys(key_mask, batch, key, keys)[:, None]
        k_gradient, v_gradient = tl.where(real, k_gradient, 0), tl.where(real, v_gradient, 0)
    if dk is not None:
        store_tile(dk, batch, part, start, keys, k_gradient * scale, SIZE)
    if dv is not None:
        store_tile(dv, batch, part, start, keys, v_gradient, SIZE)


@triton.jit(do_not_specialize=["keys"])
def attention_sum_groups(
    dk: tl.tuple, dv: tl.tuple, k_parts: tl.tuple, v_parts: tl.tuple, keys: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    row, start = tl.program_id(0) // tl.cdiv(keys, KEYS), tl.program_id(0) % tl.cdiv(keys, KEYS) * KEYS
    batch, head = row // KV_HEADS, row % KV_HEADS
    k_total, v_total = tl.zeros([KEYS, PADDED], tl.float32), tl.zeros([KEYS, PADDED], tl.float32)
    for member in range(GROUP):
        k_total += load_tile(k_parts, batch, head * GROUP + member, start, keys, KEYS, SIZE, PADDED)
        v_total += load_tile(v_parts, batch, head * GROUP + member, start, keys, KEYS, SIZE, PADDED)
    store_tile(dk, batch, head, start, keys, k_total, SIZE)
    store_tile(dv, batch, head, start, keys, v_total, SIZE)


def _statistics(lse: Tensor) -> Tensor:
    batch, heads, queries = lse.shape
    return lse.new_empty(batch, heads, 2, cdiv(queries, ALIGNMENT.value) * ALIGNMENT.value)


def _gradients(dout: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple:
    return empty_rows_like(q), empty_rows_like(k), empty_rows_like(v), _statistics(lse)


@opaque(_gradients)
def backward(
    dout: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, ranges: Tensor | None,
    key_mask: Tensor | None, scale: float, causal: bool, window: int | None, softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """dq, dk, dv and `[B,H,2,Q padded]` statistics: each query's base-2 log-sum-exp, and its `dout . out`."""
    dq, dk, dv = map(empty_rows_like, (q, k, v))
    masking = (ranges, key_mask, scale, causal, window, softcap)
    return dq, dk, dv, backward_into(dq, dk, dv, dout, out, lse, q, k, v, *masking)


def backward_into(
    dq: Tensor, dk: Tensor, dv: Tensor, dout: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor,
    ranges: Tensor | None, key_mask: Tensor | None, scale: float, causal: bool, window: int | None,
    softcap: float | None,
) -> Tensor:
    """Returns the statistics."""
    statistics = _statistics(lse)
    dout, q, k, v = map(loadable, (dout, q, k, v))
    (batch, heads, queries, size), (_, kv_heads, keys, _), device = q.shape, k.shape, q.device
    lengths = (queries, keys, *band(queries, keys, causal, window))
    shared = (strided(ranges), strided(key_mask), scale, softcap, *lengths)
    group = heads // kv_heads
    sizes = (heads, group, size, padded_head(size))

    tile = attention_tile("dq", q)
    launch(attention_dq, batch * heads * statistics.shape[3] // tile.queries, device, strided(dq), statistics,
           strided(dout), strided(out), lse, strided(q), streamed(k, tile.keys), streamed(v, tile.keys),
           *shared, batch * heads, *sizes, **tile.options)

    tile = attention_tile("dkv", q)
    tiles, bounds = cdiv(keys, tile.keys), None
    if ranges is not None:
        bounds = q.new_empty(batch * tiles, 4, dtype=torch.int32)
        launch(attention_query_tiles, batch * tiles, device, bounds, strided(ranges), *lengths,
               tile.queries, tile.keys, 1024)
    # With few key heads a program for each would leave the GPU idle, so each query head then gets its own.
    spread = group > 1 and batch * kv_heads * tiles < 1.5 * hardware.of(device).processors
    parts = [lse.new_empty(batch, heads, keys, size) for _ in range(2)] if spread else (dk, dv)
    rows = batch * (heads if spread else kv_heads)
    inputs = streamed(dout, tile.queries), streamed(q, tile.queries), strided(k), strided(v)
    for k_part, v_part in ((parts[0], None), (None, parts[1])) if tile.apart else ((parts[0], parts[1]),):
        launch(attention_dkv, rows * tiles, device, strided(k_part), strided(v_part), statistics, bounds, *inputs,
               *shared, rows, *sizes, 1 if spread else group, **tile.options)
    if spread:
        launch(attention_sum_groups, batch * kv_heads * cdiv(keys, 16), device, strided(dk), strided(dv),
               *map(strided, parts), keys, kv_heads, *sizes[1:], 16, num_warps=8)
    return statistics
