"""One token of a delta layer in one launch: its convolution, norms and gates, the state's update, and the gated norm.

The convolution's inputs are kept in a ring, the n-th token in slot `n % taps`. The heads that share q and k all write
the same values to a slot that none of them reads, where shifting the inputs along would be a race.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.conv import EPS
from liger_patch.kernels.glu import activate
from liger_patch.kernels.launcher import launch, overlapping, power_of_two
from liger_patch.kernels.math import exp, let_next_kernel_start, sigmoid, wait_for_previous_kernel
from liger_patch.kernels.softplus import softplus


@triton.jit
def _earlier(
    ring: tl.tensor, apart: tl.tensor, weight: tl.tensor, count: tl.tensor, first: tl.tensor, SIZE: tl.constexpr,
    BLOCK: tl.constexpr, TAPS: tl.constexpr, PADDED: tl.constexpr,
) -> tl.tuple:
    """Some channels, the earlier tokens' share of their convolution, and the new token's tap."""
    columns, inside = first + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < SIZE
    back = 1 + tl.arange(0, PADDED)[:, None]
    used = inside[None, :] & (back < TAPS)
    window = tl.load(ring + (count - 1 + TAPS * PADDED - back) % TAPS * apart + columns[None, :], used, other=0)
    weights = tl.load(weight + columns[None, :] * TAPS + (TAPS - 1 - back), used, other=0).to(tl.float32)
    tap = tl.load(weight + columns * TAPS + (TAPS - 1), inside, other=0).to(tl.float32)
    return columns, inside, tl.sum(window.to(tl.float32) * weights, 0), tap


@triton.jit
def _convolved(earlier: tl.tuple, new: tl.tensor, slot: tl.tensor) -> tl.tensor:
    tl.store(slot + earlier[0], new, earlier[1])
    return activate(earlier[2] + new.to(tl.float32) * earlier[3], "silu")[0]


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["counts"])
def delta_step(
    out: tl.tensor, ring: tl.tensor, states: tl.tensor, counts: tl.tensor, qkv: tl.tensor, zba: tl.tensor,
    conv: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, gain: tl.tensor, rows: tl.tensor, scale: tl.tensor,
    eps: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, PK: tl.constexpr, V: tl.constexpr,
    PV: tl.constexpr, TAPS: tl.constexpr, PADDED: tl.constexpr,
) -> None:
    KEY_WIDTH: tl.constexpr = HEADS // GROUP * K
    WIDTH: tl.constexpr = 2 * KEY_WIDTH + HEADS * V
    index, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % HEADS
    row, depth, columns = index // HEADS, tl.arange(0, PK)[:, None], tl.arange(0, PV)
    own, present = states + index * (K * V) + depth * V + columns[None, :], (depth < K) & (columns < V)[None, :]
    state = tl.load(own, present, other=0)
    count, apart = tl.load(counts + row).to(tl.int32), rows.to(tl.int64) * WIDTH
    x, ring, zba = qkv + row * WIDTH, ring + row * WIDTH, zba + row * (HEADS * (V + 2))
    for_q = _earlier(ring, apart, conv, count, head // GROUP * K, K, PK, TAPS, PADDED)
    for_k = _earlier(ring, apart, conv, count, KEY_WIDTH + head // GROUP * K, K, PK, TAPS, PADDED)
    for_v = _earlier(ring, apart, conv, count, 2 * KEY_WIDTH + head * V, V, PV, TAPS, PADDED)
    rate, shift = -exp(tl.load(a_log + head).to(tl.float32)), tl.load(dt_bias + head).to(tl.float32)
    gains = tl.load(gain + columns, columns < V, other=0).to(tl.float32)
    # All of that was there before the layer's projections began, so it is read while they run.
    wait_for_previous_kernel()
    let_next_kernel_start()

    q, k, v = tl.load(x + for_q[0], for_q[1], 0), tl.load(x + for_k[0], for_k[1], 0), tl.load(x + for_v[0], for_v[1], 0)
    gate = activate(tl.load(zba + head * V + columns, columns < V, other=0).to(tl.float32), "silu")[0]
    share = sigmoid(tl.load(zba + HEADS * V + head).to(tl.float32))
    steep = softplus(tl.load(zba + HEADS * (V + 1) + head).to(tl.float32) + shift)
    slot = ring + (count - 1 + TAPS) % TAPS * apart
    q, k, v = _convolved(for_q, q, slot), _convolved(for_k, k, slot), _convolved(for_v, v, slot)
    q, k = q * (scale * tl.rsqrt(tl.sum(q * q) + EPS)), k * tl.rsqrt(tl.sum(k * k) + EPS)

    state *= exp(rate * steep)
    state += k[:, None] * (share * (v - tl.sum(state * k[:, None], 0)))[None, :]
    tl.store(own, state, present)
    y = tl.sum(state * q[:, None], 0)
    tl.store(out + index * V + columns, y * tl.rsqrt(tl.sum(y * y) / V + eps) * gains * gate, columns < V)


def step(
    slots: Sequence[Tensor], qkv: Tensor, zba: Tensor, parameters: Sequence[Tensor], scale: float, eps: float
) -> Tensor:
    """`slots` are the ring `[taps,B,channels]`, the states `[B,heads,K,V]`, and each row's count with the new token.

    `parameters` are the convolution's weight, `a_log`, `dt_bias` and the norm's weight. All tensors are contiguous.
    """
    ring, states, counts = slots
    (rows, heads, keys, values), taps, device = states.shape, len(ring), qkv.device
    out, group = qkv.new_empty(rows, heads * values), 2 * heads * keys // (qkv.shape[1] - heads * values)
    padded = power_of_two(keys), power_of_two(values)
    launch(delta_step, rows * heads, device, out, ring, states, counts, qkv, zba, *parameters, rows, scale, eps, heads,
           group, keys, padded[0], values, padded[1], taps, power_of_two(taps),
           num_warps=max(1, padded[0] * padded[1] // 2048), **overlapping(device))
    return out
