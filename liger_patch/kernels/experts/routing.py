"""From a router's logits to each token's experts, and from those to rows in the order of their experts."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch import hardware
from liger_patch.kernels.launcher import cdiv, launch, overlapping, power_of_two
from liger_patch.kernels.math import exp, let_next_kernel_start, wait_for_previous_kernel

SORTED_AT_ONCE = 4096


class Routing(NamedTuple):
    """A choice is known by its flat index. Without the last three fields, the n-th choice has the n-th row."""

    chosen: Tensor  # [tokens, top]
    shares: Tensor  # [tokens, top]
    order: Any = None  # each row's choice
    places: Any = None  # each choice's row, or -1 if it names no expert
    bounds: Any = None  # where each expert's rows start, and where the last one's end


@triton.jit
def _probabilities(scores: tl.tensor, picked: tl.tensor, NORMALISES: tl.constexpr) -> tl.tensor:
    """A NaN spreads over its row, whether it was picked or not."""
    powers = exp(scores - tl.max(scores, 1)[:, None])
    if NORMALISES:
        powers *= picked.to(tl.float32)
    return powers / tl.sum(powers, 1)[:, None]


@triton.jit(do_not_specialize=["count"])
def experts_route(
    chosen: tl.tensor, shares: tl.tensor, logits: tl.tensor, gains: tl.tensor, given: tl.tensor, count: tl.tensor,
    scale: tl.tensor, EXPERTS: tl.constexpr, TOP: tl.constexpr, NORMALISES: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    let_next_kernel_start()
    tokens, experts = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (tokens < count) & (experts < EXPERTS)
    scores = tl.load(logits + tokens * EXPERTS + experts, inside, other=0).to(tl.float32) * scale
    scores = tl.where(experts < EXPERTS, scores, -float("inf"))
    ranks = tl.full([ROWS, BLOCK], TOP, tl.int32)
    for rank in tl.static_range(TOP):
        if given is None:  # of equal scores the first wins, and a NaN before all
            free = (ranks == TOP) & (experts < EXPERTS)
            top = tl.max(tl.where(free, scores, -float("inf")), 1)[:, None]
            best = tl.min(tl.where(free & ~(scores < top), experts, BLOCK), 1)[:, None]
        else:
            best = tl.load(given + tokens * TOP + rank, tokens < count, other=0)
        ranks = tl.where(experts == best, rank, ranks)
    values = _probabilities(scores, ranks < TOP, NORMALISES)
    if gains is not None:
        values *= tl.load(gains + experts, experts < EXPERTS, other=0).to(tl.float32)
    tl.store(chosen + tokens * TOP + ranks, experts, inside & (ranks < TOP))
    tl.store(shares + tokens * TOP + ranks, values, inside & (ranks < TOP))


@triton.jit(do_not_specialize=["count"])
def experts_route_backward(
    dlogits: tl.tensor, dgains: tl.tensor, dshares: tl.tensor, logits: tl.tensor, gains: tl.tensor, chosen: tl.tensor,
    count: tl.tensor, scale: tl.tensor, EXPERTS: tl.constexpr, TOP: tl.constexpr, NORMALISES: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    tokens, experts = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, BLOCK)[None, :]
    inside, places = (tokens < count) & (experts < EXPERTS), tokens * EXPERTS + experts
    scores = tl.load(logits + places, inside, other=0).to(tl.float32) * scale
    scores = tl.where(experts < EXPERTS, scores, -float("inf"))
    upstream, picked = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.int1)
    for rank in tl.static_range(TOP):
        here = experts == tl.load(chosen + tokens * TOP + rank, tokens < count, other=0)
        upstream = tl.where(here, tl.load(dshares + tokens * TOP + rank, tokens < count, other=0), upstream)
        picked |= here
    probabilities = _probabilities(scores, picked, NORMALISES)
    if gains is not None:
        tl.store(dgains + places, upstream * probabilities, inside)
        upstream *= tl.load(gains + experts, experts < EXPERTS, other=0).to(tl.float32)
    mean = tl.sum(upstream * probabilities, 1)[:, None]
    tl.store(dlogits + places, scale * probabilities * (upstream - mean), inside)


@triton.jit(do_not_specialize=["count"])
def experts_sort(
    order: tl.tensor, places: tl.tensor, bounds: tl.tensor, chosen: tl.tensor, count: tl.tensor, EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each expert counts the choices that come before its own, and then lists those."""
    expert, steps, before = tl.program_id(0), tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.int32)
    for start in range(0, count, BLOCK):
        owners = tl.load(chosen + start + steps, start + steps < count, other=-1)
        before += ((owners >= 0) & (owners < expert)).to(tl.int32)
    row = tl.sum(before, 0)
    tl.store(bounds + expert, row)
    for start in range(0, count, BLOCK):
        choices = start + steps
        owners = tl.load(chosen + choices, choices < count, other=-1)
        own = owners == expert
        rows = row + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(order + rows, choices, own)
        stray = (expert == 0) & (choices < count) & ((owners < 0) | (owners >= EXPERTS))
        tl.store(places + choices, tl.where(own, rows, -1), own | stray)
        row += tl.sum(own.to(tl.int32), 0)
    tl.store(bounds + EXPERTS, row, expert == EXPERTS - 1)


def route(
    logits: Tensor, top: int, normalises: bool, scale: float, gains: Tensor | None, given: Tensor | None = None
) -> Routing:
    """Each token's `top` experts, with their shares of `softmax(scale * logits)` times their `gains`.

    With `normalises`, the softmax is over those experts alone. Choices that are `given` take the place of the best.
    """
    count, experts = logits.shape
    chosen, shares = (logits.new_empty(count, top, dtype=dtype) for dtype in (torch.int32, torch.float32))
    tile = _tile(logits)
    launch(experts_route, cdiv(count, tile["ROWS"]), logits.device, chosen, shares, logits, gains, given, count, scale,
           experts, top, normalises, **tile, **overlapping(logits.device))
    return Routing(chosen, shares)


def route_backward(
    dshares: Tensor, logits: Tensor, chosen: Tensor, normalises: bool, scale: float, gains: Tensor | None
) -> tuple[Tensor, Any]:
    """The gradients of the logits and of the gains."""
    (count, experts), dlogits, tile = logits.shape, torch.empty_like(logits), _tile(logits)
    dgains = None if gains is None else torch.empty_like(logits, dtype=torch.float32)
    launch(experts_route_backward, cdiv(count, tile["ROWS"]), logits.device, dlogits, dgains, dshares, logits, gains,
           chosen, count, scale, experts, chosen.shape[1], normalises, **tile)
    return dlogits, None if dgains is None else dgains.sum(0)


def sort(routing: Routing, experts: int) -> Routing:
    chosen, count = routing.chosen, routing.chosen.numel()
    order, places, bounds = (chosen.new_empty(size, dtype=torch.int32) for size in (count, count, experts + 1))
    launch(experts_sort, experts, chosen.device, order, places, bounds, chosen, count, experts, SORTED_AT_ONCE,
           num_warps=8)
    return Routing(chosen, routing.shares, order, places, bounds)


def _tile(logits: Tensor) -> dict[str, int]:
    """A warp has whole rows to itself, so that no maximum goes through shared memory."""
    block = power_of_two(logits.shape[1])
    rows = max(1, (8192 if hardware.of(logits.device).vendor == "cpu" else 128) // block)
    return {"ROWS": rows, "BLOCK": block, "num_warps": 1}
