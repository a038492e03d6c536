"""The short causal convolution over each channel, with its activation and, for a delta layer, the norms of q and k.

Matrices are `[tokens, channels]` with unbroken rows, so nothing is transposed. The backward pass takes two launches:
one goes back to the convolution's result, and the other spreads that over the tokens before.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.column_sums import sum_rows
from liger_patch.kernels.documents import UNSPECIALISED, start_of, starts_of
from liger_patch.kernels.glu import activate
from liger_patch.kernels.indices import tiles_over
from liger_patch.kernels.launcher import cdiv, launch, opaque
from liger_patch.kernels.tiles import row_tile

EPS = tl.constexpr(1e-6)  # under the root of a head's norm
Heads = tuple[int, int]  # how many heads at the front are scaled to unit length, and their size


@triton.jit
def _place(
    length: tl.tensor, WIDTH: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """A program has some tokens of one row, and one normalised head or a block of the other columns."""
    BLOCKS: tl.constexpr = HEADS + (WIDTH - HEADS * SIZE + BLOCK - 1) // BLOCK
    block, tile, lanes = tl.program_id(0) % BLOCKS, tl.program_id(0) // BLOCKS, tl.arange(0, BLOCK)
    columns = tl.minimum(block, HEADS) * SIZE + tl.maximum(block - HEADS, 0) * BLOCK + lanes
    inside = (columns < WIDTH) & (lanes < SIZE + (block >= HEADS).to(tl.int32) * BLOCK)
    row, tokens = tile // tiles_over(length, ROWS), tile % tiles_over(length, ROWS) * ROWS + tl.arange(0, ROWS)
    return tile.to(tl.int64), row.to(tl.int64), tokens, columns, inside, block < HEADS


@triton.jit
def _weighed(
    window: tl.tuple, weight: tl.tensor, columns: tl.tensor, inside: tl.tensor, TAPS: tl.constexpr
) -> tl.tensor:
    """The sum over tiles that lie 0, 1, ... tokens away. All are loaded first, as each weight costs a barrier."""
    total = tl.zeros(window[0].shape, tl.float32)
    for away in tl.static_range(TAPS):
        tap = tl.load(weight + columns * TAPS + (TAPS - 1 - away), inside, other=0).to(tl.float32)
        total += window[away].to(tl.float32) * tap[None, :]
    return total


@triton.jit(**UNSPECIALISED)
def causal_conv(
    out: tl.tensor, partial: tl.tensor, dy: tl.tensor, x: tl.tensor, stride: tl.tensor, weight: tl.tensor,
    bias: tl.tensor, starts: tl.tensor, rows_apart: tl.tensor, tokens_apart: tl.tensor, length: tl.tensor,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, TAPS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Given `dy`, `out` is the gradient before the activation, and `partial` gathers the weight's and the bias's."""
    tile, row, tokens, columns, inside, normed = _place(length, WIDTH, HEADS, SIZE, ROWS, BLOCK)
    reach = (tokens - start_of(starts, rows_apart, tokens_apart, row, tl.minimum(tokens, length - 1)))[:, None]
    places, present = (row * length + tokens)[:, None], (tokens < length)[:, None] & inside[None, :]
    given, own = x + places * stride + columns[None, :], places * WIDTH + columns[None, :]
    window: tl.tuple = ()
    for back in tl.static_range(TAPS):
        window += (tl.load(given - back * tl.cast(stride, tl.int64), present & (back <= reach), other=0),)
    y = _weighed(window, weight, columns, inside, TAPS)
    if bias is not None:
        y += tl.load(bias + columns, inside, other=0).to(tl.float32)[None, :]
    y, slope = activate(y, ACTIVATION)
    if HEADS > 0:
        scale = tl.where(normed, tl.rsqrt(tl.sum(y * y, 1) + EPS), 1)[:, None]
        y *= scale
    if dy is not None:
        upstream = tl.load(dy + own, present, other=0).to(tl.float32)
        if HEADS > 0:
            upstream = (upstream - y * tl.where(normed, tl.sum(upstream * y, 1), 0)[:, None]) * scale
        y = upstream * slope
    tl.store(out + own, y, present)
    if partial is not None:
        mine = partial + tile * (WIDTH * (TAPS + 1))
        for back in tl.static_range(TAPS):
            tl.store(mine + back * WIDTH + columns, tl.sum(window[back].to(tl.float32) * y, 0), inside)
        tl.store(mine + TAPS * WIDTH + columns, tl.sum(y, 0), inside)


@triton.jit(**UNSPECIALISED)
def causal_conv_spread(
    dx: tl.tensor, stride: tl.tensor, dy: tl.tensor, weight: tl.tensor, starts: tl.tensor, rows_apart: tl.tensor,
    tokens_apart: tl.tensor, length: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    _, row, tokens, columns, inside, _normed = _place(length, WIDTH, 0, 0, ROWS, BLOCK)
    places = (row * length + tokens)[:, None]
    window: tl.tuple = ()
    for ahead in tl.static_range(TAPS):
        start = start_of(starts, rows_apart, tokens_apart, row, tl.minimum(tokens + ahead, length - 1))
        seen = ((tokens + ahead < length) & (start <= tokens))[:, None] & inside[None, :]
        window += (tl.load(dy + (places + ahead) * WIDTH + columns[None, :], seen, other=0),)
    total = _weighed(window, weight, columns, inside, TAPS)
    tl.store(dx + places * stride + columns[None, :], total, (tokens < length)[:, None] & inside[None, :])


def _plan(x: Tensor, length: int, weight: Tensor, heads: Heads) -> tuple[int, int, dict[str, int]]:
    """The programs across, those down, and the options."""
    (count, width), (normed, size) = x.shape, heads
    tile = row_tile("conv", max(size, min(width, 128)), x.device)
    blocks = normed + cdiv(width - normed * size, tile.block)
    return blocks, count // length * cdiv(length, tile.rows), {"TAPS": weight.shape[-1], **tile.options}


def _output(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@opaque(_output)
def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, starts: Tensor | None, length: int, activation: str,
    heads: int, size: int,
) -> Tensor:
    """The weight is contiguous, with each channel's taps last. `length` is the number of tokens in a row."""
    out, (blocks, tiles, options) = _output(x), _plan(x, length, weight, (heads, size))
    launch(causal_conv, blocks * tiles, x.device, out, None, None, x, x.stride(0), weight, bias, *starts_of(starts),
           length, activation, x.shape[1], heads, size, **options)
    return out


def backward_into(
    dx: Tensor, scratch: Tensor, dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, starts: Tensor | None,
    length: int, activation: str, heads: Heads, trains: bool,
) -> Tensor | None:
    """`scratch` may be `dy` itself. If it `trains`, returns what `parameter_gradients` takes apart."""
    width, (blocks, tiles, options) = x.shape[1], _plan(x, length, weight, heads)
    partial = x.new_empty(tiles, weight.numel() + width, dtype=torch.float32) if trains else None
    launch(causal_conv, blocks * tiles, x.device, scratch, partial, dy, x, x.stride(0), weight, bias,
           *starts_of(starts), length, activation, width, *heads, **options)
    blocks, tiles, options = _plan(x, length, weight, (0, 0))
    launch(causal_conv_spread, blocks * tiles, x.device, dx, dx.stride(0), scratch, weight, *starts_of(starts), length,
           width, **options)
    return None if partial is None else sum_rows(partial, torch.float32)


def parameter_gradients(sums: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The weight's, and the bias's in fp32. The sums lie tap by tap, from the last."""
    sums = sums.view(-1, len(weight))
    return sums[:-1].flip(0).t().reshape(weight.shape).to(weight.dtype).contiguous(), sums[-1]


def _gradients(dy: Tensor, x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _output(x), x.new_empty(weight.numel() + x.shape[1], dtype=torch.float32)


@opaque(_gradients)
def backward(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, starts: Tensor | None, length: int, activation: str
) -> tuple[Tensor, Tensor]:
    dx = _output(x)
    sums = backward_into(dx, _output(x), dy.contiguous(), x, weight, bias, starts, length, activation, (0, 0), True)
    return dx, sums  # type: ignore[return-value]
