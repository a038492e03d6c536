"""The norms of the heads and their rotation in one launch, on a matrix with each token's q, k and v side by side."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.column_sums import sum_rows
from liger_patch.kernels.launcher import cdiv, launch, overlapping, power_of_two, strided
from liger_patch.kernels.math import let_next_kernel_start, wait_for_previous_kernel
from liger_patch.kernels.rms_norm import NormSettings
from liger_patch.kernels.rope import load_pairs, store_pairs
from liger_patch.kernels.tiles import row_tile, walk

Weights = Sequence[Any] | None  # of the norms of q and k. A third, None, stands for a norm of v without a weight
Heads = tuple[int, int, int, int]  # how many of q, how many of k, their size, and how many of their columns turn


@triton.jit
def _load(
    rows: tl.tensor, stride: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr, ROTARY: tl.constexpr, PAIRS: tl.constexpr
) -> tl.tuple:
    """Heads as pairs of columns: first the pairs that turn, then the other columns, paired up in the same way."""
    if ROTARY == SIZE:
        first, second = load_pairs(rows, stride, inside, SIZE, PAIRS, False)
    else:
        pair = tl.arange(0, PAIRS)[None, :].to(tl.int64)
        rests = inside & (pair >= ROTARY // 2) & (pair < SIZE // 2)
        first, second = load_pairs(rows, stride, inside, ROTARY, PAIRS, False)
        first += tl.load(rows + (pair + ROTARY // 2) * stride, rests, other=0).to(tl.float32)
        second += tl.load(rows + (pair + SIZE // 2) * stride, rests, other=0).to(tl.float32)
    return first, second


@triton.jit
def _store(
    rows: tl.tensor, inside: tl.tensor, first: tl.tensor, second: tl.tensor,
    SIZE: tl.constexpr, ROTARY: tl.constexpr, PAIRS: tl.constexpr,
) -> None:
    store_pairs(rows, 1, inside, first, second, ROTARY, PAIRS, False)
    if ROTARY < SIZE:
        pair = tl.arange(0, PAIRS)[None, :].to(tl.int64)
        rests = inside & (pair >= ROTARY // 2) & (pair < SIZE // 2)
        tl.store(rows + pair + ROTARY // 2, first, rests)
        tl.store(rows + pair + SIZE // 2, second, rests)


@triton.jit
def _weight(
    weight: tl.tuple, offset: tl.tensor, SIZE: tl.constexpr, ROTARY: tl.constexpr, PAIRS: tl.constexpr
) -> tl.tuple:
    zero = tl.zeros([1, 1], tl.int32)
    first, second = _load(weight[0] + zero, weight[1], zero == 0, SIZE, ROTARY, PAIRS)
    return first + offset, second + offset


@triton.jit
def _unit(first: tl.tensor, second: tl.tensor, inside: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    scale = tl.where(inside, tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / SIZE + eps), 0)
    return first * scale, second * scale, scale


@triton.jit
def _rows(
    tile: tl.tensor, cos: tl.tensor, sin: tl.tensor, tokens: tl.tensor, period: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr, ROWS: tl.constexpr, PAIRS: tl.constexpr,
) -> tl.tuple:
    """A tile's tokens, heads, mask and angles. Heads run fastest, and so share their angles through the L1 cache."""
    rows = (tile * ROWS + tl.arange(0, ROWS))[:, None]
    token, head = rows // HEADS, rows % HEADS
    inside, angle = token < tokens, (token % period).to(tl.int64) * ROTARY
    cos1, cos2 = load_pairs(cos + angle, 1, inside, ROTARY, PAIRS, False)
    sin1, sin2 = load_pairs(sin + angle, 1, inside, ROTARY, PAIRS, False)
    if ROTARY < SIZE:
        rests = tl.arange(0, PAIRS)[None, :] >= ROTARY // 2
        cos1, cos2 = tl.where(rests, 1, cos1), tl.where(rests, 1, cos2)
    return token.to(tl.int64), head, inside, cos1, cos2, sin1, sin2


@triton.jit(do_not_specialize=["tokens", "period", "batch", "slots"], do_not_specialize_on_alignment=["counts"])
def head_rope_forward(
    out: tl.tensor, qkv: tl.tensor, cos: tl.tensor, sin: tl.tensor, q_weight: tl.tuple, k_weight: tl.tuple,
    cache: tl.tensor, counts: tl.tensor, tokens: tl.tensor, period: tl.tensor, batch: tl.tensor, slots: tl.tensor,
    eps: tl.tensor, offset: tl.tensor, CAST_FIRST: tl.constexpr, OUT_WIDTH: tl.constexpr, WIDTH: tl.constexpr,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr, ROWS: tl.constexpr,
    PAIRS: tl.constexpr, NORMS_V: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    let_next_kernel_start()
    HEADS: tl.constexpr = Q_HEADS + KV_HEADS * (1 if cache is None and not NORMS_V else 2)
    token, head, inside, cos1, cos2, sin1, sin2 = _rows(
        tl.program_id(0), cos, sin, tokens, period, HEADS, SIZE, ROTARY, ROWS, PAIRS)
    given1, given2 = _load(qkv + token * WIDTH + head * SIZE, 1, inside, SIZE, ROTARY, PAIRS)
    first, second = given1, given2
    if q_weight is not None:
        first, second, _ = _unit(first, second, inside, eps, SIZE)
        if NORMS_V:
            given1, given2 = first, second
        if CAST_FIRST:
            first, second = first.to(qkv.dtype.element_ty), second.to(qkv.dtype.element_ty)
        q1, q2 = _weight(q_weight, offset, SIZE, ROTARY, PAIRS)
        k1, k2 = _weight(k_weight, offset, SIZE, ROTARY, PAIRS)
        first, second = first * tl.where(head < Q_HEADS, q1, k1), second * tl.where(head < Q_HEADS, q2, k2)
    first, second, turns = first * cos1 - second * sin1, second * cos2 + first * sin2, head < Q_HEADS + KV_HEADS
    if NORMS_V:
        first, second = tl.where(turns, first, given1), tl.where(turns, second, given2)
    _store(out + token * OUT_WIDTH + head * SIZE, inside if NORMS_V else inside & turns, first, second,
           SIZE, ROTARY, PAIRS)
    if cache is not None:
        length = tokens // batch
        sequence, later = token.to(tl.int32) // length, length - token.to(tl.int32) % length
        rank = tl.load(counts + sequence, inside, other=0).to(tl.int32) - later  # negative for padding
        row = (tl.where(turns, 0, batch) + sequence).to(tl.int64) * KV_HEADS + (head - Q_HEADS) % KV_HEADS
        _store(cache + (row * slots + rank % slots) * SIZE, inside & (head >= Q_HEADS) & (rank >= 0) & (later <= slots),
               tl.where(turns, first, given1), tl.where(turns, second, given2), SIZE, ROTARY, PAIRS)


@triton.jit(do_not_specialize=["tokens", "period"])
def head_rope_backward(
    dqkv: tl.tensor, partial_dweights: tl.tensor, qkv: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    q_weight: tl.tuple, k_weight: tl.tuple, tokens: tl.tensor, period: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr, ROWS: tl.constexpr,
    PAIRS: tl.constexpr, STAGES: tl.constexpr, NORMS_V: tl.constexpr,
) -> None:
    let_next_kernel_start()
    HEADS: tl.constexpr = Q_HEADS + KV_HEADS * (2 if NORMS_V else 1)
    # The programs are a multiple of the heads, so each row of a program's tiles stays with one head.
    is_q = ((tl.program_id(0) * ROWS + tl.arange(0, ROWS)) % HEADS < Q_HEADS)[:, None]
    turns = ((tl.program_id(0) * ROWS + tl.arange(0, ROWS)) % HEADS < Q_HEADS + KV_HEADS)[:, None]
    if q_weight is not None:
        q1, q2 = _weight(q_weight, offset, SIZE, ROTARY, PAIRS)
        k1, k2 = _weight(k_weight, offset, SIZE, ROTARY, PAIRS)
        weight1, weight2 = tl.where(is_q, q1, k1), tl.where(is_q, q2, k2)
        if NORMS_V:
            weight1, weight2 = tl.where(turns, weight1, 1), tl.where(turns, weight2, 1)
    dweight1, dweight2 = tl.zeros([ROWS, PAIRS], tl.float32), tl.zeros([ROWS, PAIRS], tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens * HEADS, ROWS), tl.num_programs(0), num_stages=STAGES):
        token, head, inside, cos1, cos2, sin1, sin2 = _rows(
            tile, cos, sin, tokens, period, HEADS, SIZE, ROTARY, ROWS, PAIRS)
        place = (token * (Q_HEADS + 2 * KV_HEADS) + head) * SIZE
        up1, up2 = _load(dqkv + place, 1, inside, SIZE, ROTARY, PAIRS)
        d1, d2 = up1 * cos1 + up2 * sin2, up2 * cos2 - up1 * sin1
        if NORMS_V:
            d1, d2 = tl.where(turns, d1, up1), tl.where(turns, d2, up2)
        if q_weight is not None:
            first, second = _load(qkv + place, 1, inside, SIZE, ROTARY, PAIRS)
            first, second, scale = _unit(first, second, inside, eps, SIZE)
            dweight1, dweight2 = dweight1 + d1 * first, dweight2 + d2 * second
            d1, d2 = d1 * weight1, d2 * weight2
            along_row = tl.sum(d1 * first + d2 * second, 1)[:, None] / SIZE
            d1, d2 = (d1 - first * along_row) * scale, (d2 - second * along_row) * scale
        _store(dqkv + place, inside, d1, d2, SIZE, ROTARY, PAIRS)
    if partial_dweights is not None:
        for is_k in tl.static_range(2):
            zero, mine = tl.zeros([1, 1], tl.int32), is_q != (is_k == 1)
            if NORMS_V:
                mine &= turns
            _store(partial_dweights + (2 * tl.program_id(0) + is_k) * SIZE + zero, zero == 0,
                   tl.sum(tl.where(mine, dweight1, 0), 0)[None, :], tl.sum(tl.where(mine, dweight2, 0), 0)[None, :],
                   SIZE, ROTARY, PAIRS)


def _norms(weights: Weights) -> tuple[Any, Any, bool]:
    """The weights of q and k as the kernels take them, and whether v is normalised."""
    return (strided(weights[0]), strided(weights[1]), len(weights) == 3) if weights else (None, None, False)


def forward(
    out: Tensor, qkv: Tensor, cos: Tensor, sin: Tensor, weights: Weights, norm: NormSettings, heads: Heads,
    cache: Tensor | None = None, counts: Tensor | None = None,
) -> Tensor:
    """Write the finished q and k, and v if it has a norm, to the first columns of `out`, which may be `qkv` itself.

    `cos` and `sin` are contiguous, and repeat if they have fewer rows than there are tokens. k and v also go to a
    `cache` `[2,B,H,slots,D]`, each sequence's n-th token to slot `n % slots`, where `counts` includes those given.
    Without a cache or a norm of v, `qkv` need not have v.
    """
    (q_heads, kv_heads, size, _), tokens, device = heads, qkv.shape[0], qkv.device
    tile, (*gains, norms_v) = row_tile("rope", size // 2, device), _norms(weights)
    rows = tokens * (q_heads + kv_heads * (1 if cache is None and not norms_v else 2))
    launch(head_rope_forward, cdiv(rows, tile.rows), device, out, qkv, cos, sin, *gains,
           cache, counts, tokens, cos.shape[:-1].numel(), *((1, 1) if cache is None else cache.shape[1:4:2]), *norm,
           out.shape[1], qkv.shape[1], *heads, tile.rows, power_of_two(size // 2), norms_v, num_warps=tile.warps,
           **overlapping(device))
    return out


def backward(
    dqkv: Tensor, qkv: Tensor, cos: Tensor, sin: Tensor, weights: Weights, norm: NormSettings, heads: Heads,
    train_weights: bool,
) -> tuple[Tensor | None, ...]:
    """Take `dqkv` back through `forward`, in place. Returns the gradients of the two norms' weights."""
    (q_heads, kv_heads, size, _), tokens, device = heads, qkv.shape[0], qkv.device
    tile = row_tile("head_rope_backward" if weights else "rope", size // 2, device)
    *gains, norms_v = _norms(weights)
    a_token = q_heads + kv_heads * (1 + norms_v)
    programs, stages = cdiv(tokens * a_token, tile.rows), 1
    if weights:
        programs, stages = walk(tile, programs, 4 * (qkv.element_size() + cos.element_size()), device)
        programs = max(1, programs // a_token) * a_token
    partial = qkv.new_empty(programs, 2 * size, dtype=torch.float32) if train_weights else None
    launch(head_rope_backward, programs, device, dqkv, partial, qkv, cos, sin, *gains,
           tokens, cos.shape[:-1].numel(), *norm[:2], *heads, tile.rows, power_of_two(size // 2), stages, norms_v,
           num_warps=tile.warps)
    return (None, None) if partial is None or weights is None else sum_rows(partial, weights[0].dtype).chunk(2)
