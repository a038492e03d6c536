"""Linears on the few rows of a decoding step, which take as long as reading their weights.

One launch serves q, k and v, or gate and up with their activation. Each warp takes its own stretch of the inner
dimension, since one chain of matrix instructions could not keep up with the memory.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch import hardware
from liger_patch.kernels.glu import activate, compile_joined
from liger_patch.kernels.launcher import cdiv, compile_ahead, launch, nowhere, overlapping, power_of_two, strided
from liger_patch.kernels.math import let_next_kernel_start, prefetch, wait_for_previous_kernel
from liger_patch.kernels.rows import at
from liger_patch.kernels.tiles import few_rows_tile

MOST_ROWS = 32
MOST_RANK = 128
_compiled: set[tuple[Any, ...]] = set()


class Adapted(NamedTuple):
    """LoRA on each of a launch's weights, all of one rank."""

    hidden: Tensor  # the low-rank activations side by side, from the launch just before, on the same input
    matrices: Sequence[Tensor]  # B
    scale: float


@triton.jit
def _b(b: tl.tensor, columns: tl.tensor, width: tl.tensor, RANK: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    rank = tl.arange(0, PADDED)[:, None]
    return tl.load(b + columns * RANK + rank, (columns < width) & (rank < RANK), 0)


@triton.jit
def _adapter(
    hidden: tl.tensor, b: tl.tensor, rows: tl.tensor, count: tl.tensor, RANK: tl.constexpr, LOW: tl.constexpr
) -> tl.tensor:
    rank = tl.arange(0, b.shape[0])
    low = tl.load(hidden + rows[:, None] * LOW + rank, (rows < count)[:, None] & (rank < RANK), 0)
    return tl.dot(low, b.to(low.dtype))


@triton.jit
def _chosen(first: tl.tensor, second: tl.tensor, third: tl.tensor, index: tl.tensor) -> tl.tensor:
    pointer = first
    if index == 1:
        pointer = second
    if index == 2:
        pointer = third
    return pointer


@triton.jit(do_not_specialize=["count"])
def few_rows_linear(
    out: tl.tensor, x: tl.tensor, w0: tl.tensor, w1: tl.tensor, w2: tl.tensor, b0: tl.tensor, b1: tl.tensor,
    b2: tl.tensor, hidden: tl.tensor, u0: tl.tensor, u1: tl.tensor, u2: tl.tensor, scale: tl.tensor, factor: tl.tuple,
    count: tl.tensor, INNER: tl.constexpr, WIDTH: tl.constexpr, OTHERS: tl.constexpr, RANK: tl.constexpr,
    PADDED: tl.constexpr, LOW: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, WARPS: tl.constexpr, AHEAD: tl.constexpr,
) -> None:
    """`w0` has `WIDTH` rows. `w1` is the up projection if there is an activation; else it and `w2` have `OTHERS`.

    `u0` to `u2` are their adapters' B matrices, and `hidden` has `LOW` columns. A `factor` stands in for up's output.
    """
    HAS_UP: tl.constexpr = ACTIVATION is not None and factor is None
    tile, weight, bias, width, offset, adapter, low = tl.program_id(0), w0, b0, WIDTH, 0, u0, hidden
    if OTHERS > 0:
        FIRST: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
        EACH: tl.constexpr = (OTHERS + COLUMNS - 1) // COLUMNS
        index = (tile >= FIRST).to(tl.int32) + (tile >= FIRST + EACH).to(tl.int32)
        weight, width = _chosen(w0, w1, w2, index), tl.where(index == 0, WIDTH, OTHERS)
        offset = tl.where(index == 0, 0, WIDTH + (index - 1) * OTHERS)
        tile -= tl.where(index == 0, 0, FIRST + (index - 1) * EACH)
        if b0 is not None:
            bias = _chosen(b0, b1, b2, index)
        if hidden is not None:
            adapter, low = _chosen(u0, u1, u2, index), hidden + index * RANK
    rows, columns = tl.arange(0, ROWS), tile * COLUMNS + tl.arange(0, COLUMNS)
    starts = tl.minimum(columns, width - 1).to(tl.int64) * INNER
    if hidden is not None:
        first_b = _b(adapter, columns, width, RANK, PADDED)
        if HAS_UP:
            second_b = _b(u1, columns, width, RANK, PADDED)
    elif AHEAD > 0:  # the weights do not depend on the kernel before, so they are fetched while that runs
        lines = starts[:, None] + tl.minimum(tl.arange(0, AHEAD) * 64, INNER - 1)[None, :]
        prefetch(weight + lines)
        if HAS_UP:
            prefetch(w1 + lines)
    # The kernel before an adapted one makes `hidden`, and lets this one start only once `x` is there. So the two run
    # side by side, and `x` is read past the L1 cache, which only a wait refreshes. Copies of under 16 bytes
    # cannot go past it.
    if hidden is None or INNER % 8 != 0:
        wait_for_previous_kernel()
    let_next_kernel_start()

    parts, steps = tl.arange(0, WARPS)[:, None, None] * DEPTH, tl.arange(0, DEPTH)
    total, ups = tl.zeros([WARPS, ROWS, COLUMNS], tl.float32), tl.zeros([WARPS, ROWS, COLUMNS], tl.float32)
    for start in range(0, INNER, WARPS * DEPTH):
        across, down = start + parts + steps[None, None, :], start + parts + steps[None, :, None]
        inside = (rows < count)[None, :, None] & (across < INNER)
        values = tl.load(x + rows[None, :, None] * INNER + across, inside, 0, cache_modifier=".cg")
        places = starts[None, None, :] + down
        total = tl.dot(values, tl.load(weight + places, down < INNER, 0).to(values.dtype), total)
        if HAS_UP:
            ups = tl.dot(values, tl.load(w1 + places, down < INNER, 0).to(values.dtype), ups)
    result = tl.sum(total, 0)
    if hidden is not None:
        wait_for_previous_kernel()
        result += scale * _adapter(low, first_b, rows, count, RANK, LOW)
    if b0 is not None:
        result += tl.load(bias + columns, columns < width, other=0).to(tl.float32)[None, :]
    if factor is not None:
        inside = (rows < count)[:, None] & (columns < width)[None, :]
        result = activate(result, ACTIVATION)[0] * tl.load(at(factor, rows.to(tl.int64), columns), inside)
    if HAS_UP:
        up = tl.sum(ups, 0)
        if hidden is not None:
            up += scale * _adapter(hidden + RANK, second_b, rows, count, RANK, LOW)
        if b0 is not None:
            up += tl.load(b1 + columns, columns < width, other=0).to(tl.float32)[None, :]
        result = activate(result, ACTIVATION)[0] * up
    tl.store(out + rows[:, None] * (WIDTH + 2 * OTHERS) + offset + columns[None, :], result,
             (rows < count)[:, None] & (columns < width)[None, :])


def suits(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Any]) -> bool:
    """fp32 rows go to cuBLAS, as a matrix instruction would round them. The interpreter does not."""
    first, vendor = weights[0], hardware.of(x.device).vendor
    if x.shape[0] > MOST_ROWS or not (vendor == "cpu" or (vendor == "nvidia" and x.dtype != torch.float32)):
        return False
    for weight, bias in zip(weights, biases, strict=True):
        if (bias is None) != (biases[0] is None):
            return False
        for each in (weight,) if bias is None else (weight, bias):
            if each.dtype != first.dtype or each.device != x.device or not each.is_contiguous():
                return False
    return True


def linear(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Any], activation: str | None, adapted: Adapted | None = None,
    factor: Tensor | None = None,
) -> Tensor:
    """One linear; or three with their outputs side by side; or with an `activation`, the gated product of two.

    With a `factor` too, it is the gated product of one linear and that matrix.
    """
    _compile_for_every_batch(x, weights, biases, activation, adapted, factor)
    programs, width, arguments, options = _plan(x.shape[0], x, weights, biases, activation, adapted, factor)
    out = x.new_empty(x.shape[0], width)
    launch(few_rows_linear, programs, x.device, out, x, *arguments, **options)
    return out


def _compile_for_every_batch(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Any], activation: str | None, adapted: Adapted | None,
    factor: Tensor | None,
) -> None:
    """Get both tiles ready, and the activation that follows cuBLAS on more rows. Later calls only look that up."""
    first, device = weights[0], x.device
    key = (device, hardware.pretended, x.dtype, first.dtype, first.shape, weights[-1].shape, len(weights), activation,
           biases[0] is None, adapted and (adapted.matrices[0].dtype, adapted.hidden.shape[1]))
    if key in _compiled:
        return
    unused = nowhere(x.dtype, device)
    for count in (1, MOST_ROWS):
        _, _, arguments, options = _plan(count, x, weights, biases, activation, adapted, factor)
        compile_ahead(few_rows_linear, device, unused, unused, *arguments, **options)
    if activation is not None and factor is None:
        compile_joined(first.shape[0], x.dtype, device, activation)
    _compiled.add(key)


def _plan(
    count: int, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Any], activation: str | None,
    adapted: Adapted | None, factor: Tensor | None,
) -> tuple[int, int, tuple[Any, ...], dict[str, int]]:
    """For `count` rows like those of `x`: the programs, the output's width, the arguments after `x`, the options."""
    inner, width = x.shape[1], weights[0].shape[0]
    others = weights[1].shape[0] if len(weights) == 3 else 0
    step_bytes = weights[0].element_size() * (2 if activation and factor is None else 1)
    tile = few_rows_tile(count, inner, width + 2 * others, step_bytes, hardware.of(x.device))
    programs, absent = cdiv(width, tile["COLUMNS"]) + 2 * cdiv(others, tile["COLUMNS"]), [None] * (3 - len(weights))
    lora: tuple[Any, ...] = (None,) * 5
    ranks = 0, 0, 0
    if adapted is not None:
        lora, rank = (adapted.hidden, *adapted.matrices, *absent, adapted.scale), adapted.matrices[0].shape[1]
        ranks = rank, max(16, power_of_two(rank)), adapted.hidden.shape[1]
    tensors = (*weights, *absent, *biases, *absent, *lora, strided(factor))
    arguments = (*tensors, count, inner, width, others, *ranks, activation)
    return programs, width + 2 * others, arguments, tile | overlapping(x.device)
