"""Casts to FP8 (e4m3), in the two layouts that its matrix products take.

Each row has its own scale, so one pass over a matrix is enough, and no token's rounding depends on another's. A product
that sums over the rows needs the transpose, under one scale. Scales are powers of two, so that second cast rounds
nothing anew but what underflows. An infinity becomes a NaN, which a gradient scaler sees as well.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch import hardware
from liger_patch.kernels.launcher import cdiv, launch, power_of_two, strided
from liger_patch.kernels.rows import at, element_tile
from liger_patch.reference.fp8 import MULTIPLE

SAMPLE = tl.constexpr(16)  # numbers of each row of a frozen weight, by which a change to it is noticed
LARGEST = tl.constexpr(448.0)
LEAST_SCALE = tl.constexpr(2.0**-63)  # that of a row of zeros. The product of two is still a normal number.
WIDEST = 32768  # a wider row is read twice
WEIGHT_TILE = {"ROWS": 32, "BLOCK": 256, "num_warps": 8}
TRANSPOSED_TILE = {"ROWS": 128, "BLOCK": 128, "num_warps": 8}


class Rows(NamedTuple):
    """Stands for `values * scales`."""

    values: Tensor
    scales: Tensor  # `[rows, 1]`, or `[1]` for them all

    @classmethod
    def empty(cls, count: int, width: int, like: Tensor) -> "Rows":
        count = cdiv(count, MULTIPLE) * MULTIPLE
        values = like.new_empty(count, width, dtype=torch.float8_e4m3fn)
        return cls(values, like.new_empty(count, 1, dtype=torch.float32))


@triton.jit
def scale_for(largest: tl.tensor) -> tl.tensor:
    """The least power of two that brings `largest` into range."""
    bits = (largest * (1 / LARGEST)).to(tl.int32, bitcast=True)
    return tl.maximum(((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True), LEAST_SCALE)


@triton.jit
def store_scaled(pointers: tl.tensor, values: tl.tensor, scale: tl.tensor, inside: tl.tensor) -> None:
    tl.store(pointers, (values.to(tl.float32) * (1 / scale)[:, None]).to(tl.float8e4nv), inside)


@triton.jit
def _in_two_passes(
    out: tl.tensor, scales: tl.tensor, x: tl.tuple, rows: tl.tensor, count: tl.tensor, filled: tl.tensor,
    width: tl.tensor, BLOCK: tl.constexpr,
) -> None:
    largest = tl.zeros([rows.shape[0], BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(at(x, rows, columns), (rows < count)[:, None] & (columns < width)[None, :], other=0)
        largest = tl.maximum(largest, tl.abs(values.to(tl.float32)))
    scale = scale_for(tl.max(largest, 1))
    tl.store(scales + rows, scale, rows < filled)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        within = (columns < width)[None, :]
        values = tl.load(at(x, rows, columns), (rows < count)[:, None] & within, other=0)
        store_scaled(out + rows[:, None] * width + columns[None, :], values, scale, (rows < filled)[:, None] & within)


@triton.jit(do_not_specialize=["count"])
def fp8_rows(
    out: tl.tensor, scales: tl.tensor, x: tl.tuple, count: tl.tensor, filled: tl.tensor, width: tl.tensor,
    WHOLE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    if WHOLE:
        columns = tl.arange(0, BLOCK)
        within = (columns < width)[None, :]
        values = tl.load(at(x, rows, columns), (rows < count)[:, None] & within, other=0)
        scale = scale_for(tl.max(tl.abs(values.to(tl.float32)), 1))
        tl.store(scales + rows, scale, rows < filled)
        store_scaled(out + rows[:, None] * width + columns[None, :], values, scale, (rows < filled)[:, None] & within)
    else:
        _in_two_passes(out, scales, x, rows, count, filled, width, BLOCK)


@triton.jit
def fp8_refresh(
    out: tl.tensor, scales: tl.tensor, samples: tl.tensor, x: tl.tuple, count: tl.tensor, width: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    rows, places = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, SAMPLE)[None, :]
    columns, inside = (rows % (width // SAMPLE) * SAMPLE)[:, None] + places, (rows < count)[:, None]
    now = tl.load(x[0] + rows[:, None] * x[1] + columns * x[2], inside, other=0).to(tl.float32)
    before = tl.load(samples + rows[:, None] * SAMPLE + places, inside, other=0)
    if tl.min((now == before).to(tl.int32)) == 0:
        _in_two_passes(out, scales, x, rows, count, count, width, BLOCK)
        tl.store(samples + rows[:, None] * SAMPLE + places, now, inside)


@triton.jit
def fp8_transpose(
    out: tl.tuple, out_scales: tl.tensor, x: tl.tuple, scales: tl.tensor, largest: tl.tensor, count: tl.tensor,
    width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    rows, columns, inside = element_tile(count, width, ROWS, BLOCK)
    scale = tl.load(largest)
    values = tl.load(at(x, rows, columns), inside).to(tl.float32)
    if scales is not None:
        values *= (tl.load(scales + rows, rows < count) * (1 / scale))[:, None]
    else:
        values *= 1 / scale
    tl.store(at(out, columns, rows), tl.trans(values.to(tl.float8e4nv)), tl.trans(inside))
    if out_scales is not None:
        tl.store(out_scales + columns, scale, (columns < width) & (tl.min(rows) == 0))


def row_options(block: int, per_thread: int, device: torch.device) -> dict[str, int]:
    rows = max(1, (2**16 if hardware.of(device).vendor == "cpu" else 4096) // block)
    return {"ROWS": rows, "BLOCK": block, "num_warps": min(rows * block // per_thread // 32, 16)}


def rows(x: Tensor) -> Rows:
    out = Rows.empty(x.shape[0], x.shape[1], x)
    rows_into(*out, x)
    return out


def rows_into(values: Tensor, scales: Tensor, x: Tensor) -> None:
    (count, width), filled = x.shape, values.shape[0]
    options = row_options(power_of_two(width) if width <= WIDEST else 8192, 32, x.device)
    launch(fp8_rows, cdiv(filled, options["ROWS"]), x.device, values, scales, strided(x), count, filled, width,
           width <= WIDEST, **options)


def refresh(values: Tensor, scales: Tensor, samples: Tensor, weight: Tensor) -> None:
    """As `rows_into`, for those rows alone that no longer match their `samples`. The host waits for no answer."""
    launch(fp8_refresh, cdiv(weight.shape[0], WEIGHT_TILE["ROWS"]), weight.device, values, scales, samples,
           strided(weight), *weight.shape, **WEIGHT_TILE)


def transposed(x: Rows) -> Rows:
    """With one scale."""
    out = Rows(x.values.new_empty(x.values.shape[::-1]), x.scales.amax(0))
    transpose_into(out.values, None, *x, out.scales)
    return out


def transpose_into(out: Tensor, out_scales: Tensor | None, x: Tensor, scales: Tensor | None, largest: Tensor) -> None:
    """`x` has `scales` if it is in FP8. All of `out` gets the scale `largest`, which is repeated in `out_scales`."""
    (count, width), tile = x.shape, TRANSPOSED_TILE
    launch(fp8_transpose, cdiv(count, tile["ROWS"]) * cdiv(width, tile["BLOCK"]), x.device, strided(out), out_scales,
           strided(x), scales, largest, count, width, **tile)
