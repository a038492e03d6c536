"""The forward pass: one launch solves every chunk's system, and a second carries the state along the chunks."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.attention.common import product
from liger_patch.kernels.delta.common import (
    BETA,
    CARRIED,
    KEPT,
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
from liger_patch.kernels.launcher import launch, opaque
from liger_patch.kernels.math import exp
from liger_patch.kernels.tiles import padded_head


@triton.jit
def _inverse(below: tl.tensor, WORKING: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """`(I + below)^-1`, from blocks on the diagonal that double in size. A series in `below` would cancel."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse, narrow = tl.where(i == j, 1, tl.where((i ^ j) == 1, -below, 0)), (-below).to(WORKING)
    for level in tl.static_range(1, 6):
        if (1 << level) < CHUNK:
            blocks = inverse.to(WORKING)
            joints = tl.where((i ^ j) >> level == 1, narrow, tl.zeros_like(narrow))
            inverse = product(product(blocks, joints, None), blocks, inverse)
    return inverse


@triton.jit(**UNSPECIALISED)
def delta_solve(
    pairs: tl.tensor, factors: tl.tensor, q: tl.tuple, k: tl.tuple, g: tl.tuple, beta: tl.tuple, a_log: tl.tensor,
    dt_bias: tl.tensor, starts: tl.tensor, rows_apart: tl.tensor, tokens_apart: tl.tensor, length: tl.tensor,
    scale: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, PK: tl.constexpr, V: tl.constexpr,
    PV: tl.constexpr, CHUNK: tl.constexpr,
) -> None:
    index, chunks, within = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK), tl.arange(0, CHUNK)
    head, row, first = index % HEADS, index // HEADS // chunks, tl.program_id(0) // HEADS % chunks * CHUNK
    place, inside = row * length + first, first + within < length
    start = start_of(starts, rows_apart, tokens_apart, row, tl.minimum(first + within, length - 1))
    log, share, _ = load_gates(g, beta, a_log, dt_bias, place + within, inside, head)
    total = tl.cumsum(log, 0)
    whole = tl.sum(tl.where(within == CHUNK - 1, total, 0))
    tl.store(vector(factors, index, TOTAL, CHUNK), total)
    # A row's first document continues the initial state.
    tl.store(vector(factors, index, CARRIED, CHUNK), tl.where(start < tl.maximum(first, 1), exp(total), 0))
    tl.store(vector(factors, index, KEPT, CHUNK), tl.where(first + within >= tl.max(start), exp(whole - total), 0))
    tl.store(vector(factors, index, BETA, CHUNK), share)

    keys = load_heads(k, place, inside, head // GROUP, tl.arange(0, PK), K)
    queries = load_heads(q, place, inside, head // GROUP, tl.arange(0, PK), K)
    decay = decays(total, start - first, CHUNK)
    tl.store(square(pairs, index, 1, CHUNK), product(queries, tl.trans(keys), None) * decay * scale)
    below = tl.where(within[:, None] > within[None, :], product(keys, tl.trans(keys), None) * decay * share[:, None], 0)
    # With keys of unit length no entry passes 1, so fp16's three more bits cost nothing.
    WORKING: tl.constexpr = tl.float32 if keys.dtype == tl.float32 else tl.float16
    tl.store(square(pairs, index, 0, CHUNK), _inverse(below, WORKING, CHUNK))


@triton.jit(**UNSPECIALISED)
def delta_scan(
    out: tl.tuple, final: tl.tensor, updates: tl.tuple, states: tl.tensor, pairs: tl.tensor, factors: tl.tensor,
    q: tl.tuple, k: tl.tuple, v: tl.tuple, initial: tl.tensor, splits: tl.tensor, starts: tl.tensor,
    rows_apart: tl.tensor, tokens_apart: tl.tensor, length: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr,
    GROUP: tl.constexpr, K: tl.constexpr, PK: tl.constexpr, V: tl.constexpr, PV: tl.constexpr, CHUNK: tl.constexpr,
    VALUES: tl.constexpr, STAGES: tl.constexpr,
) -> None:
    row, head, columns, lo, hi = scan_place(starts, rows_apart, tokens_apart, length, splits, HEADS, PV, VALUES)
    if lo < hi:
        state, depth = tl.zeros([VALUES, PK], tl.float32), tl.arange(0, PK)
        if initial is not None:
            pointers, present = outer_state(initial, row * HEADS + head, columns, K, PK, V)
            state = tl.load(pointers, present & (lo == 0), other=0).to(tl.float32)
        for chunk in tl.range(lo // CHUNK, tl.cdiv(hi, CHUNK), num_stages=STAGES):
            tokens, index = chunk * CHUNK + tl.arange(0, CHUNK), (row * tl.cdiv(length, CHUNK) + chunk) * HEADS + head
            place, mine = row * length + chunk * CHUNK, (tokens >= lo) & (tokens < hi)
            keys = load_heads(k, place, mine, head // GROUP, depth, K)
            queries = load_heads(q, place, mine, head // GROUP, depth, K)
            values = tl.trans(load_heads(v, place, mine, head, columns, V)).to(tl.float32)
            carried = tl.load(vector(factors, index, CARRIED, CHUNK))[None, :]
            before, decay = state.to(keys.dtype), decay_over_chunk(factors, index, CHUNK)
            if states is not None:
                tl.store(inner_state(states, index, columns, depth, PK, PV), before, chunk * CHUNK >= lo)

            error = values - product(before, tl.trans(keys), None) * carried
            error *= tl.load(vector(factors, index, BETA, CHUNK))[None, :]
            update = product(error, tl.trans(tl.load(square(pairs, index, 0, CHUNK))), None)
            state = product(update * tl.load(vector(factors, index, KEPT, CHUNK))[None, :], keys, state * decay)
            result = product(before, tl.trans(queries), None) * (carried * scale)
            result = product(update, tl.trans(tl.load(square(pairs, index, 1, CHUNK))), result)
            store_heads(out, place, mine, head, columns, V, tl.trans(result.to(keys.dtype)))
            if updates is not None:
                store_heads(updates, place, mine, head, columns, V, tl.trans(update.to(keys.dtype)))
        if final is not None:
            pointers, present = outer_state(final, row * HEADS + head, columns, K, PK, V)
            tl.store(pointers, state, present & (hi == length))


def _buffers(given: Operands, for_backward: bool) -> list[Tensor]:
    """Each chunk's two matrices and four vectors; then each token's update, and the state before each chunk."""
    v, chunk, count = given.v, given.tile.chunk, given.chunks * given.v.shape[1]
    found = [v.new_empty(count, 2, chunk, chunk), v.new_empty(count, 4, chunk, dtype=torch.float32)]
    if for_backward:
        found += [v.new_empty(v.shape), v.new_empty(count, padded_head(v.shape[2]), padded_head(given.k.shape[2]))]
    return found


def forward_into(
    out: Tensor, final: Tensor | None, given: Operands, initial: Tensor | None, for_backward: bool
) -> list[Tensor]:
    """The states are contiguous `[B,heads,K,V]`. Returns what the backward pass needs, if one is to come."""
    pairs, factors, *rest = saved = _buffers(given, for_backward)
    q, k, v, device, common = *map(by_head, given[:3]), out.device, given.common
    launch(delta_solve, len(pairs), device, pairs, factors, q, k, *given.gates, *common, num_warps=given.tile.warps)
    programs, splits, options = given.scan()
    updates, states = (by_head(rest[0]), rest[1]) if rest else (None, None)
    launch(delta_scan, programs, device, by_head(out), final, updates, states, pairs, factors, q, k, v, initial, splits,
           *common, **options)
    return saved if for_backward else []


def _outputs(given: Operands) -> list[Tensor]:
    (_, heads, values), keys = given.v.shape, given.k.shape[2]
    return [given.v.new_empty(given.v.shape), given.v.new_empty(given.rows, heads, keys, values, dtype=torch.float32)]


def _fake(*args: Any) -> list[Tensor]:
    *operands, _, for_backward = args
    given = Operands(*operands)
    return _outputs(given) + (_buffers(given, True) if for_backward else [])


@opaque(_fake)
def forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, starts: Tensor | None, length: int, scale: float,
    initial: Tensor | None, for_backward: bool,
) -> list[Tensor]:
    """The output, the final state, and what the backward pass needs."""
    out, final = _outputs(given := Operands(q, k, v, g, beta, starts, length, scale))
    return [out, final, *forward_into(out, final, given, initial, for_backward)]
