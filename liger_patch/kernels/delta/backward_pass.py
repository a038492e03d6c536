"""The backward pass: one launch carries the state's gradient back along the chunks, and a second does all the rest."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.attention.backward_pass import attention_sum_groups
from liger_patch.kernels.attention.common import product
from liger_patch.kernels.column_sums import sum_rows
from liger_patch.kernels.delta.common import (
    BETA,
    CARRIED,
    KEPT,
    STRONGEST,
    TOTAL,
    Operands,
    by_head,
    decay_over_chunk,
    decays,
    inner_state,
    load_gates,
    load_heads,
    outer_state,
    scan_place,
    square,
    store_heads,
    vector,
)
from liger_patch.kernels.documents import UNSPECIALISED, start_of
from liger_patch.kernels.launcher import cdiv, launch, opaque, strided
from liger_patch.kernels.tiles import padded_head


@triton.jit(**UNSPECIALISED)
def delta_scan_backward(
    derrors: tl.tuple, dstates: tl.tensor, dinitial: tl.tensor, dout: tl.tuple, dfinal: tl.tensor, pairs: tl.tensor,
    factors: tl.tensor, q: tl.tuple, k: tl.tuple, splits: tl.tensor, starts: tl.tensor, rows_apart: tl.tensor,
    tokens_apart: tl.tensor, length: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr,
    K: tl.constexpr, PK: tl.constexpr, V: tl.constexpr, PV: tl.constexpr, CHUNK: tl.constexpr, VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Writes the gradients of the state after each chunk, and of the right side of each chunk's system."""
    row, head, columns, lo, hi = scan_place(starts, rows_apart, tokens_apart, length, splits, HEADS, PV, VALUES)
    if lo < hi:
        dstate, depth, end = tl.zeros([VALUES, PK], tl.float32), tl.arange(0, PK), tl.cdiv(hi, CHUNK)
        if dfinal is not None:
            pointers, present = outer_state(dfinal, row * HEADS + head, columns, K, PK, V)
            dstate = tl.load(pointers, present & (hi == length), other=0).to(tl.float32)
        for done in tl.range(0, end - lo // CHUNK, num_stages=STAGES):
            chunk = end - 1 - done
            tokens, index = chunk * CHUNK + tl.arange(0, CHUNK), (row * tl.cdiv(length, CHUNK) + chunk) * HEADS + head
            place, mine = row * length + chunk * CHUNK, (tokens >= lo) & (tokens < hi)
            keys = load_heads(k, place, mine, head // GROUP, depth, K)
            queries = load_heads(q, place, mine, head // GROUP, depth, K)
            upstream = tl.trans(load_heads(dout, place, mine, head, columns, V))
            carried = tl.load(vector(factors, index, CARRIED, CHUNK))[None, :]
            after, decay = dstate.to(keys.dtype), decay_over_chunk(factors, index, CHUNK)
            ends_here = tl.minimum((chunk + 1) * CHUNK, length) <= hi
            tl.store(inner_state(dstates, index, columns, depth, PK, PV), after, ends_here)

            dupdate = product(after, tl.trans(keys), None) * tl.load(vector(factors, index, KEPT, CHUNK))[None, :]
            dupdate = product(upstream, tl.load(square(pairs, index, 1, CHUNK)), dupdate)
            derror = product(dupdate, tl.load(square(pairs, index, 0, CHUNK)), None)
            dstate = product(upstream.to(tl.float32) * (carried * scale), queries, dstate * decay)
            dstate = product(derror * -(carried * tl.load(vector(factors, index, BETA, CHUNK))[None, :]), keys, dstate)
            store_heads(derrors, place, mine, head, columns, V, tl.trans(derror.to(keys.dtype)))
        if dinitial is not None:
            pointers, present = outer_state(dinitial, row * HEADS + head, columns, K, PK, V)
            tl.store(pointers, dstate, present & (lo == 0))


@triton.jit(**UNSPECIALISED)
def delta_gradients(
    dq: tl.tuple, dk: tl.tuple, dv: tl.tuple, dg: tl.tuple, dbeta: tl.tuple, partial: tl.tensor, dout: tl.tuple,
    derrors: tl.tuple, dstates: tl.tensor, updates: tl.tuple, states: tl.tensor, pairs: tl.tensor, factors: tl.tensor,
    q: tl.tuple, k: tl.tuple, v: tl.tuple, g: tl.tuple, beta: tl.tuple, a_log: tl.tensor, dt_bias: tl.tensor,
    starts: tl.tensor, rows_apart: tl.tensor, tokens_apart: tl.tensor, length: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, PK: tl.constexpr, V: tl.constexpr, PV: tl.constexpr,
    CHUNK: tl.constexpr, KEYS: tl.constexpr, STAGES: tl.constexpr,
) -> None:
    """One chunk of one head. `dq` and `dk` have a place for each of the heads that share a key head."""
    index, chunks, within = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK), tl.arange(0, CHUNK)
    head, row, first = index % HEADS, index // HEADS // chunks, tl.program_id(0) // HEADS % chunks * CHUNK
    place, inside, columns = row * length + first, first + within < length, tl.arange(0, PV)
    start = start_of(starts, rows_apart, tokens_apart, row, tl.minimum(first + within, length - 1)) - first
    share, below = tl.load(vector(factors, index, BETA, CHUNK)), within[:, None] > within[None, :]
    upstream = load_heads(dout, place, inside, head, columns, V)
    update = load_heads(updates, place, inside, head, columns, V)
    derror = load_heads(derrors, place, inside, head, columns, V)

    # Within the chunk. `flow[i,j]` is the gradient of the logarithm of the decay from j to i.
    decay = decays(tl.load(vector(factors, index, TOTAL, CHUNK)), start, CHUNK)
    dscores = product(upstream, tl.trans(update), None)
    flow = tl.where(below, dscores * tl.load(square(pairs, index, 1, CHUNK)).to(tl.float32), 0)
    dscores = (dscores * decay * scale).to(update.dtype)
    dsystem = tl.where(below, -product(derror, tl.trans(update), None) * decay, 0)
    whole = load_heads(k, place, inside, head // GROUP, tl.arange(0, PK), K)
    weighed = dsystem * product(whole, tl.trans(whole), None)
    dshare, flow = tl.sum(weighed, 1), flow + weighed * share[:, None]
    reaching = tl.sum(flow, 1) - tl.sum(flow, 0)
    dsystem = (dsystem * share[:, None]).to(update.dtype)
    dsystem += tl.trans(dsystem)  # the two triangles do not overlap

    # Through the states. Triton 3.6 is reported to miscompile such a loop on Hopper for tiles of 64 keys.
    carried, kept = tl.load(vector(factors, index, CARRIED, CHUNK)), tl.load(vector(factors, index, KEPT, CHUNK))
    read, leaving, through = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32), tl.zeros([PV], tl.float32)
    for offset in tl.range(0, PK, KEYS, num_stages=STAGES):
        depth = offset + tl.arange(0, KEYS)
        queries = load_heads(q, place, inside, head // GROUP, depth, K)
        keys = load_heads(k, place, inside, head // GROUP, depth, K)
        before = tl.load(inner_state(states, index, columns, depth, PK, PV))
        after = tl.load(inner_state(dstates, index, columns, depth, PK, PV))
        through += tl.sum(before.to(tl.float32) * after.to(tl.float32), 1)
        dqueries = product(upstream, before, None) * (carried * scale)[:, None]
        reaching += tl.sum(dqueries * queries, 1)
        store_heads(dq, place, inside, head, depth, K, product(dscores, keys, dqueries))
        reading = product(derror, before, None) * carried[:, None]
        writing = product(update, after, None) * kept[:, None]
        read, leaving = read + tl.sum(reading * keys, 1), leaving + tl.sum(writing * keys, 1)
        dkeys = product(tl.trans(dscores), queries, writing - reading * share[:, None])
        store_heads(dk, place, inside, head, depth, K, product(dsystem, keys, dkeys))

    # Loaded again, since holding them all this while would spill.
    derror = load_heads(derrors, place, inside, head, columns, V).to(tl.float32)
    store_heads(dv, place, inside, head, columns, V, derror * share[:, None])
    dshare += tl.sum(derror * load_heads(v, place, inside, head, columns, V), 1) - read
    # A token's decay acts on all that reaches it or a later token, and on all that an earlier one left behind.
    later = tl.where(start[:, None] <= within[None, :], (reaching - read * share)[:, None], 0)
    dlog = tl.sum(tl.where(within[:, None] >= within[None, :], later, leaving[:, None]), 0)
    dlog += decay_over_chunk(factors, index, CHUNK) * tl.sum(through)
    log, _, slope = load_gates(g, beta, a_log, dt_bias, place + within, inside, head)
    dlog = tl.where(inside & (log != STRONGEST) & ((start < within) | (first + within == 0)), dlog, 0)
    if a_log is not None:
        dshare *= share * (1 - share)
    if partial is not None:
        tl.store(partial + 2 * index - head, tl.sum(dlog * log))
        tl.store(partial + 2 * index - head + HEADS, tl.sum(dlog * slope))
    tl.store(dg[0] + (place + within) * dg[1] + head * dg[2], dlog * slope, inside)
    tl.store(dbeta[0] + (place + within) * dbeta[1] + head * dbeta[2], dshare, inside)


def backward_into(
    gradients: Sequence[Tensor], dinitial: Tensor | None, dout: Tensor, dfinal: Tensor | None, given: Operands,
    saved: Sequence[Tensor], trains: bool = False,
) -> Tensor | None:
    """`gradients` are those of the first five operands. If it `trains`, returns those of `a_log` and `dt_bias`."""
    (pairs, factors, updates, states), tile, device, common = saved, given.tile, dout.device, given.common
    (q, k, v), upstream, (tokens, heads, _) = map(by_head, given[:3]), by_head(dout), dout.shape
    derrors, dstates = by_head(torch.empty_like(updates)), torch.empty_like(states)
    programs, splits, options = given.scan()
    launch(delta_scan_backward, programs, device, derrors, dstates, dinitial, upstream, dfinal, pairs, factors, q, k,
           splits, *common, **options, num_warps=tile.scan_back_warps)
    partial = factors.new_empty(given.chunks, 2 * heads) if trains else None
    _, key_heads, keys = given.k.shape
    dq, dk = gradients[:2] if heads == key_heads else (dout.new_empty(tokens, heads, keys) for _ in range(2))
    launch(delta_gradients, len(pairs), device, *map(by_head, (dq, dk, gradients[2])), *map(strided, gradients[3:]),
           partial, upstream, derrors, dstates, by_head(updates), states, pairs, factors, q, k, v, *given.gates,
           *common, KEYS=tile.keys, STAGES=tile.key_stages, num_warps=tile.warps)
    if heads > key_heads:
        one_row = [(x, 0, x.stride(1), x.stride(0), x.stride(2)) for x in (*gradients[:2], dq, dk)]
        launch(attention_sum_groups, key_heads * cdiv(tokens, 32), device, *one_row, tokens, key_heads,
               heads // key_heads, keys, padded_head(keys), 32, num_warps=4)
    return None if partial is None else sum_rows(partial, torch.float32)


def _gradients(dout: Tensor, dfinal: Tensor, saved: Any, *operands: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (*operands[:5], dfinal)]


@opaque(_gradients)
def backward(
    dout: Tensor, dfinal: Tensor, saved: list[Tensor], q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    starts: Tensor | None, length: int, scale: float,
) -> list[Tensor]:
    """The gradients of the first five operands, and of the initial state."""
    *gradients, dinitial = found = _gradients(dout, dfinal, saved, q, k, v, g, beta)
    given = Operands(q, k, v, g, beta, starts, length, scale)
    backward_into(gradients, dinitial, dout.contiguous(), dfinal.contiguous(), given, saved)
    return found
