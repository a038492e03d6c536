"""Around the grouped products of a mixture of experts. Matrices are contiguous.

Each token has a row for each of its experts, and `places` `[tokens, top]` says where those are. Sums are gathered, not
scattered, so they need no atomics.
"""

import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.launcher import cdiv, launch
from liger_patch.kernels.math import sigmoid
from liger_patch.kernels.rows import element_tile
from liger_patch.kernels.tiles import row_tile


@triton.jit(do_not_specialize=["count"])
def experts_mix(
    out: tl.tensor, rows: tl.tensor, places: tl.tensor, weights: tl.tensor, count: tl.tensor, width: tl.tensor,
    TOP: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    tokens, columns, inside = element_tile(count, width, ROWS, BLOCK)
    total = tl.zeros([ROWS, BLOCK], tl.float32)
    for choice in tl.static_range(TOP):
        place = tl.load(places + tokens * TOP + choice, tokens < count, other=0)
        values = tl.load(rows + place[:, None] * width + columns[None, :], inside, other=0).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + tokens * TOP + choice, tokens < count, other=0).to(tl.float32)[:, None]
        total += values
    tl.store(out + tokens[:, None] * width + columns[None, :], total, inside)


@triton.jit(do_not_specialize=["count"])
def experts_mix_backward(
    drows: tl.tensor, dweights: tl.tensor, dout: tl.tensor, rows: tl.tensor, places: tl.tensor, weights: tl.tensor,
    count: tl.tensor, width: tl.tensor, TOP: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    choices = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    place, along = tl.load(places + choices, choices < count, other=0), tl.zeros([ROWS, BLOCK], tl.float32)
    weight = tl.load(weights + choices, choices < count, other=0).to(tl.float32)[:, None]
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        inside = (choices < count)[:, None] & (columns < width)
        upstream = tl.load(dout + (choices // TOP)[:, None] * width + columns, inside, other=0).to(tl.float32)
        along += upstream * tl.load(rows + place[:, None] * width + columns, inside, other=0).to(tl.float32)
        tl.store(drows + place[:, None] * width + columns, upstream * weight, inside)
    tl.store(dweights + choices, tl.sum(along, 1), choices < count)


@triton.jit
def clamped_glu(
    out: tl.tensor, dy: tl.tensor, gate_up: tl.tensor, count: tl.tensor, alpha: tl.tensor, limit: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """GPT-OSS's activation, on alternating gates and ups. Given `dy`, it writes their gradient and not the product."""
    start, count = tl.program_id(0).to(tl.int64) * BLOCK, tl.cast(count, tl.int64)
    singles, pairs = start + tl.arange(0, BLOCK), 2 * start + tl.arange(0, 2 * BLOCK)
    gate, up = tl.split(tl.reshape(tl.load(gate_up + pairs, pairs < 2 * count, other=0).to(tl.float32), [BLOCK, 2]))
    high, wide = gate > limit, tl.abs(up) > limit
    gate, up = tl.where(high, limit, gate), tl.where(wide, tl.where(up > 0, limit, -limit), up) + 1
    share = sigmoid(alpha * gate)
    if dy is None:
        tl.store(out + singles, up * gate * share, singles < count)
    else:
        upstream = tl.load(dy + singles, singles < count, other=0).to(tl.float32) * share
        dgate = tl.where(high, 0, upstream * up * (1 + alpha * gate * (1 - share)))
        dup = tl.where(wide, 0, upstream * gate)
        tl.store(out + pairs, tl.reshape(tl.join(dgate, dup), [2 * BLOCK]), pairs < 2 * count)


def mix(out: Tensor, rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    """Write the sum of each token's rows, weighted if there are `weights`."""
    (count, width), tile = out.shape, row_tile("glu", out.shape[1], out.device)
    launch(experts_mix, cdiv(count, tile.rows) * cdiv(width, tile.block), out.device, out, rows, places, weights,
           count, width, places.shape[1], **tile.options)
    return out


def mix_backward(dout: Tensor, rows: Tensor, places: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    (count, width), tile = rows.shape, row_tile("glu", rows.shape[1], rows.device)
    drows, dweights = rows.new_empty(rows.shape), weights.new_empty(weights.shape)
    launch(experts_mix_backward, cdiv(count, tile.rows), rows.device, drows, dweights, dout, rows, places, weights,
           count, width, places.shape[1], **tile.options)
    return drows, dweights


def clamped(gate_up: Tensor, dy: Tensor | None, alpha: float, limit: float) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // (2 if dy is None else 1))
    count, tile = gate_up.numel() // 2, row_tile("glu", 1, out.device)
    launch(clamped_glu, cdiv(count, tile.rows), out.device, out, dy, gate_up, count, alpha, limit, tile.rows)
    return out
