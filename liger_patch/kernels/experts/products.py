"""Products in which each expert's rows meet that expert's matrix.

The host does not know how many rows an expert has. So an expert whose rows start at `s` takes the tiles from
`s // ROWS + expert` on, which leaves it enough of them, and a program that finds no rows in its tile ends at once.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_cuda

from liger_patch import hardware
from liger_patch.kernels.experts.routing import Routing
from liger_patch.kernels.experts.rows import gated
from liger_patch.kernels.launcher import cdiv, launch, overlapping, power_of_two, strided
from liger_patch.kernels.math import let_next_kernel_start, wait_for_previous_kernel
from liger_patch.kernels.rows import in_group
from liger_patch.kernels.tiles import padded_head
from liger_patch.reference.mixture import Gating, Stack

Factor = tuple[Tensor, int]  # a matrix, and how many choices share one of its rows; 0 if it has the sorted rows
TILES_DOWN = tl.constexpr(8)  # before programs go across, which keeps both operands in the L2 cache


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# "single" is for a decoding step's unsorted rows, and "thin" for an adapter's rank. Only "hopper" was timed.
TILES = {
    "hopper": {"wide": Tile(128, 256, 64, 8, 4), "thin": Tile(64, 64, 128, 4, 4), "single": Tile(16, 32, 256, 4, 4),
               "outer": Tile(128, 128, 32, 4, 4)},
    "small": {"wide": Tile(64, 128, 32, 4, 3), "thin": Tile(64, 32, 64, 4, 3), "single": Tile(16, 32, 128, 4, 3),
              "outer": Tile(64, 128, 32, 4, 3)},
    "fp32": dict.fromkeys(("wide", "thin", "single", "outer"), Tile(32, 32, 32, 4, 1)),
    "interpreter": dict.fromkeys(("wide", "thin", "single", "outer"), Tile(64, 128, 128, 1, 1)),
}


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(a, b.to(a.dtype), total, input_precision="bf16x6" if a.dtype == tl.float32 and is_cuda() else "ieee")


@triton.jit
def _row_tile(
    bounds: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """The tile's expert, its first row, and the end of that expert's rows."""
    experts = tl.arange(0, PADDED)
    starts = tl.load(bounds + experts, experts < EXPERTS, other=0)
    expert = tl.sum(((starts // ROWS + experts <= tile) & (experts < EXPERTS)).to(tl.int32), 0) - 1
    start = tl.load(bounds + expert)
    return expert, start + (tile - expert - start // ROWS) * ROWS, tl.load(bounds + expert + 1)


@triton.jit(do_not_specialize=["tiles"])
def experts_product(
    out: tl.tensor, gate_up: tl.tensor, x: tl.tensor, weight: tl.tuple, bias: tl.tuple, hidden: tl.tensor, b: tl.tuple,
    chosen: tl.tensor, shares: tl.tensor, order: tl.tensor, bounds: tl.tensor, tiles: tl.tensor, scale: tl.tensor,
    alpha: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr, TOP: tl.constexpr,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, WIDTH: tl.constexpr, INNER: tl.constexpr, RANK: tl.constexpr,
    RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:
    """`x` has a row for each token if there is a `TOP`. The shares multiply the gated product, or else the bias."""
    wait_for_previous_kernel()
    let_next_kernel_start()
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    top = tl.program_id(0) // (TILES_DOWN * ACROSS) * TILES_DOWN
    within, down = tl.program_id(0) - top * ACROSS, tl.minimum(tiles - top, TILES_DOWN)
    tile, column = top + within % down, within // down * COLUMNS
    if bounds is None:
        expert, first, end = tl.load(chosen + tile), tile, tile + 1
    else:
        expert, first, end = _row_tile(bounds, tile, EXPERTS, PADDED, ROWS)
    if first >= end:
        return
    expert, rows = expert.to(tl.int64), (first + tl.arange(0, ROWS)).to(tl.int64)
    live, choices, sources = (rows < end)[:, None], rows, rows
    if order is not None:
        choices = tl.load(order + rows, rows < end, other=0).to(tl.int64)
    if TOP > 0:
        sources = choices // TOP
    columns, steps = column + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    inside = (columns < WIDTH)[None, :]
    if ACTIVATION is not None and not INTERLEAVED:  # so that one thread holds a gate and its up
        columns = columns // 2 + columns % 2 * (WIDTH // 2)
    wide, total = columns.to(tl.int64)[None, :], tl.zeros([ROWS, COLUMNS], tl.float32)
    if hidden is not None:
        for start in tl.range(0, RANK, RANKS, num_stages=1):  # a high rank would not fit beside the next loop's tiles
            ranks = start + tl.arange(0, RANKS)
            low = tl.load(hidden + rows[:, None] * RANK + ranks[None, :], live & (ranks < RANK)[None, :], other=0)
            places = expert * b[1] + wide * b[2] + ranks[:, None] * b[3]
            total = _dot(low, tl.load(b[0] + places, inside & (ranks < RANK)[:, None], other=0), total)
        total *= scale
    left = x + sources[:, None] * INNER + steps[None, :]
    right = weight[0] + expert * weight[1] + wide * weight[2] + steps.to(tl.int64)[:, None] * weight[3]
    for start in range(0, INNER, DEPTH):
        deep = (steps < INNER - start) | (INNER % DEPTH == 0)
        total = _dot(tl.load(left, live & deep[None, :], 0), tl.load(right, inside & deep[:, None], 0), total)
        left, right = left + DEPTH, right + DEPTH * weight[3]
    if bias is not None or ACTIVATION is not None:
        share = tl.load(shares + choices, rows < end, other=0).to(tl.float32)[:, None]
    if bias is not None:
        shift = tl.load(bias[0] + expert * bias[1] + wide * bias[2], inside, other=0).to(tl.float32)
        total += shift * share if ACTIVATION is None else shift
    if ACTIVATION is None:
        tl.store(out + rows[:, None] * WIDTH + wide, total, live & inside)
    else:
        gates, ups = tl.split(tl.reshape(total, [ROWS, COLUMNS // 2, 2]))
        halves = (column // 2 + tl.arange(0, COLUMNS // 2))[None, :]
        if gate_up is not None and INTERLEAVED:
            tl.store(gate_up + rows[:, None] * WIDTH + wide, total, live & inside)
        elif gate_up is not None:
            tl.store(gate_up + rows[:, None] * WIDTH + halves, gates, live & (halves < WIDTH // 2))
            tl.store(gate_up + rows[:, None] * WIDTH + halves + WIDTH // 2, ups, live & (halves < WIDTH // 2))
        product = gated(gates, ups, alpha, limit, ACTIVATION)[0] * share
        tl.store(out + rows[:, None] * (WIDTH // 2) + halves, product, live & (halves < WIDTH // 2))


@triton.jit
def _operand(
    matrix: tl.tuple, order: tl.tensor, rows: tl.tensor, end: tl.tensor, columns: tl.tensor, EVERY: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    sources = rows
    if EVERY > 0:
        sources = tl.load(order + rows, rows < end, other=0) // EVERY
    places = sources.to(tl.int64)[:, None] * matrix[1] + columns[None, :]
    return tl.load(matrix[0] + places, (rows < end)[:, None] & (columns < WIDTH)[None, :], other=0)


@triton.jit
def experts_outer(
    out: tl.tuple, left: tl.tuple, right: tl.tuple, order: tl.tensor, bounds: tl.tensor, scale: tl.tensor,
    LEFT_EVERY: tl.constexpr, RIGHT_EVERY: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:
    DOWN: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    expert, within = tl.program_id(0) // (DOWN * ACROSS), tl.program_id(0) % (DOWN * ACROSS)
    lines, columns = within // ACROSS * ROWS + tl.arange(0, ROWS), within % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    total, end = tl.zeros([ROWS, COLUMNS], tl.float32), tl.load(bounds + expert + 1)
    for start in range(tl.load(bounds + expert), end, DEPTH):
        rows = start + tl.arange(0, DEPTH)
        a = _operand(left, order, rows, end, lines, LEFT_EVERY, HEIGHT)
        total = _dot(tl.trans(a), _operand(right, order, rows, end, columns, RIGHT_EVERY, WIDTH), total)
    places = in_group(out, expert.to(tl.int64), lines.to(tl.int64), columns)
    tl.store(places, total * scale, (lines < HEIGHT)[:, None] & (columns < WIDTH)[None, :])


def product(
    x: Tensor, routing: Routing, by_token: bool, stack: Stack, hidden: Tensor | None = None,
    gating: Gating | None = None, gate_up: Tensor | None = None,
) -> Tensor:
    """Each row's linear, on the contiguous `x` and the adapter's `hidden`. `by_token` says that `x` has a token a row.

    With `gating` it returns the gated product, and writes the linear's output into `gate_up` if that is given.
    """
    (experts, width, inner), count = stack.weight.shape, routing.chosen.numel()
    tile = _tile("single" if routing.bounds is None else "thin" if width <= 64 else "wide", x)
    columns, depth = min(tile.columns, padded_head(width)), min(tile.depth, padded_head(inner))
    tiles = count if routing.bounds is None else count // tile.rows + experts
    rank = 0 if hidden is None else hidden.shape[1]
    out = x.new_empty(count, width // 2 if gating else width)
    name, interleaved, alpha, limit = gating or (None, False, 0.0, 0.0)
    launch(experts_product, tiles * cdiv(width, columns), x.device, out, gate_up, x, strided(stack.weight),
           strided(stack.bias), hidden, strided(stack.b), routing.chosen, routing.shares, routing.order, routing.bounds,
           tiles, stack.scale, alpha, limit, name, interleaved, routing.chosen.shape[1] * by_token, experts,
           power_of_two(experts), width, inner, rank, min(padded_head(rank), 32), tile.rows, columns, depth,
           num_warps=tile.warps, num_stages=tile.stages, **overlapping(x.device))
    return out


def outer(out: Tensor, routing: Routing, left: Factor, right: Factor, scale: float = 1.0) -> None:
    """Write `scale * left.T @ right` over each expert's rows: a weight's gradient."""
    if out.shape[1] < out.shape[2] and out.shape[1] <= 64:  # a matrix instruction wants its long side first
        out, left, right = out.mT, right, left
    (experts, height, width), tile = out.shape, _tile("outer", left[0])
    rows, columns = min(tile.rows, padded_head(height)), min(tile.columns, padded_head(width))
    factors: Any = [(x, x.stride(0)) for x, _ in (left, right)]
    launch(experts_outer, experts * cdiv(height, rows) * cdiv(width, columns), out.device, strided(out), *factors,
           routing.order, routing.bounds, scale, left[1], right[1], height, width, rows, columns, tile.depth,
           num_warps=tile.warps, num_stages=tile.stages)


def _tile(kind: str, x: Tensor) -> Tile:
    gpu = hardware.of(x.device)
    table = "hopper" if (gpu.vendor, gpu.arch) == ("nvidia", 90) else "small"
    return TILES["interpreter" if gpu.vendor == "cpu" else "fp32" if x.dtype == torch.float32 else table][kind]
