"""Between and after the products: the gated product's gradient, and the sum of each token's rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.experts.routing import Routing
from liger_patch.kernels.glu import activate
from liger_patch.kernels.launcher import cdiv, launch, overlapping
from liger_patch.kernels.math import let_next_kernel_start, sigmoid, wait_for_previous_kernel
from liger_patch.kernels.rows import element_tile
from liger_patch.kernels.tiles import row_tile
from liger_patch.reference.mixture import Gating


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, alpha: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """The gated product, and its slopes along the gate and along the up projection."""
    if ACTIVATION == "clamped_silu":
        high, wide = gate > limit, tl.abs(up) > limit
        gate, up = tl.where(high, limit, gate), tl.where(wide, tl.where(up > 0, limit, -limit), up) + 1
        share = sigmoid(alpha * gate)
        activated, slope = gate * share, tl.where(high, 0, share * (1 + alpha * gate * (1 - share)))
        along_up = tl.where(wide, 0, activated)
    else:
        activated, slope = activate(gate, ACTIVATION)
        along_up = activated
    return activated * up, slope * up, along_up


@triton.jit(do_not_specialize=["count"])
def experts_gate_backward(
    dgate_up: tl.tensor, dshares: tl.tensor, dproduct: tl.tensor, gate_up: tl.tensor, shares: tl.tensor,
    places: tl.tensor, count: tl.tensor, width: tl.tensor, alpha: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr, REBUILD: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    choices = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows = tl.load(places + choices, choices < count, other=-1).to(tl.int64)[:, None]
    share = tl.load(shares + choices, choices < count, other=0).to(tl.float32)[:, None]
    along = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns, pairs = start + tl.arange(0, BLOCK)[None, :], 2 * start + tl.arange(0, 2 * BLOCK)[None, :]
        inside, both, row = (rows >= 0) & (columns < width), (rows >= 0) & (pairs < 2 * width), rows * 2 * width
        if INTERLEAVED:
            gate, up = tl.split(tl.reshape(tl.load(gate_up + row + pairs, both, other=0), [ROWS, BLOCK, 2]))
        else:
            gate, up = tl.load(gate_up + row + columns, inside, 0), tl.load(gate_up + row + width + columns, inside, 0)
        upstream = tl.load(dproduct + rows * width + columns, inside, other=0).to(tl.float32)
        product, along_gate, along_up = gated(gate.to(tl.float32), up.to(tl.float32), alpha, limit, ACTIVATION)
        along += upstream * product
        dgate, dup = upstream * share * along_gate, upstream * share * along_up
        if INTERLEAVED:
            tl.store(dgate_up + row + pairs, tl.reshape(tl.join(dgate, dup), [ROWS, 2 * BLOCK]), both)
        else:
            tl.store(dgate_up + row + columns, dgate, inside)
            tl.store(dgate_up + row + width + columns, dup, inside)
        if REBUILD:
            tl.store(dproduct + rows * width + columns, product * share, inside)
    tl.store(dshares + choices, tl.sum(along, 1), choices < count)


@triton.jit(do_not_specialize=["count"])
def experts_mix(
    out: tl.tensor, rows: tl.tensor, places: tl.tensor, addend: tl.tensor, gate: tl.tensor, count: tl.tensor,
    width: tl.tensor, TOP: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    let_next_kernel_start()
    tokens, columns, inside = element_tile(count, width, ROWS, BLOCK)
    total, here = tl.zeros([ROWS, BLOCK], tl.float32), tokens[:, None] * width + columns[None, :]
    if addend is not None:
        total = tl.load(addend + here, inside, other=0).to(tl.float32)
    if gate is not None:
        total *= sigmoid(tl.load(gate + tokens, tokens < count, other=0).to(tl.float32))[:, None]
    for choice in tl.static_range(TOP):
        place = tokens * TOP + choice
        if places is not None:
            place = tl.load(places + place, tokens < count, other=0).to(tl.int64)
        values = tl.load(rows + place[:, None] * width + columns[None, :], inside & (place >= 0)[:, None], other=0)
        total += values.to(tl.float32)
    tl.store(out + here, total, inside)


def gate_backward(
    dgate_up: Tensor, dproduct: Tensor, gate_up: Tensor, routing: Routing, gating: Gating, rebuild: bool
) -> Tensor:
    """Write `dgate_up`, which may be `gate_up` itself, and return the gradient of the shares.

    With `rebuild`, the gated product takes the place of its gradient.
    """
    (count, width), dshares = dproduct.shape, torch.empty_like(routing.shares, dtype=torch.float32)
    tile = row_tile("glu", min(width, 256), dproduct.device)
    launch(experts_gate_backward, cdiv(count, tile.rows), dproduct.device, dgate_up, dshares, dproduct, gate_up,
           routing.shares, routing.places, count, width, gating.alpha, gating.limit, gating.activation,
           gating.interleaved, rebuild, **tile.options)
    return dshares


def mix(rows: Tensor, routing: Routing, addend: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
    """The sum of each token's rows, and of the `addend` times the sigmoid of the token's `gate`."""
    (count, top), width = routing.chosen.shape, rows.shape[1]
    out, tile = rows.new_empty(count, width), row_tile("glu", width, rows.device)
    launch(experts_mix, cdiv(count, tile.rows) * cdiv(width, tile.block), rows.device, out, rows, routing.places,
           addend, gate, count, width, top, **tile.options, **overlapping(rows.device))
    return out
