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
from liger_patch.kernels.documents import start_of, starts_of
from liger_patch.kernels.glu import activate
from liger_patch.kernels.indices import tiles_over
from liger_patch.kernels.launcher import cdiv, launch, opaque, power_of_two
from liger_patch.kernels.tiles import conv_tile

EPS = tl.constexpr(1e-6)  # under the root of a head's norm
Heads = tuple[int, int]  # how many heads at the front are scaled to unit length, and their size
_UNSPECIALISED = {"do_not_specialize": ["count", "length", "rows_apart", "tokens_apart"],
                  "do_not_specialize_on_alignment": ["starts"]}


@triton.jit
def _columns(
    weight: tl.tensor, WIDTH: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, TAPS: tl.constexpr,
    PADDED: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tuple:
    """A program has one normalised head, or a block of the other columns, and walks down the tokens with others."""
    BLOCKS: tl.constexpr = HEADS + (WIDTH - HEADS * SIZE + BLOCK - 1) // BLOCK
    block, lanes = tl.program_id(0) % BLOCKS, tl.arange(0, BLOCK)
    normed = block < HEADS
    columns = tl.minimum(block, HEADS) * SIZE + tl.maximum(block - HEADS, 0) * BLOCK + lanes
    inside = (columns < WIDTH) & (lanes < SIZE + (block >= HEADS).to(tl.int32) * BLOCK)
    back = tl.arange(0, PADDED)[:, None, None]  # how many tokens a tap looks back
    weights = tl.load(weight + columns[None, None, :] * TAPS + (TAPS - 1 - back), inside[None, None, :] & (back < TAPS),
                      other=0).to(tl.float32)
    return columns, inside, normed, weights, tl.program_id(0) // BLOCKS, tl.num_programs(0) // BLOCKS


@triton.jit(**_UNSPECIALISED)
def causal_conv(
    out: tl.tensor, partial: tl.tensor, dy: tl.tensor, x: tl.tensor, stride: tl.tensor, weight: tl.tensor,
    bias: tl.tensor, starts: tl.tensor, rows_apart: tl.tensor, tokens_apart: tl.tensor, count: tl.tensor,
    length: tl.tensor, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    TAPS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Given `dy`, `out` is the gradient before the activation, and `partial` gathers the weight's and the bias's."""
    columns, inside, normed, weights, walker, walkers = _columns(weight, WIDTH, HEADS, SIZE, TAPS, PADDED, BLOCK)
    back = tl.arange(0, PADDED)[:, None, None]
    dweights, dbias = tl.zeros([PADDED, ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    for tile in range(walker, tiles_over(count, ROWS), walkers):
        places = tile * ROWS + tl.arange(0, ROWS)
        real, places = places < count, tl.minimum(places, count - 1)
        reach = places % length - start_of(starts, rows_apart, tokens_apart, places // length, places % length)
        seen = (back <= tl.minimum(reach, TAPS - 1)[None, :, None]) & inside[None, None, :]
        window = tl.load(x + (places[None, :, None] - back).to(tl.int64) * stride + columns[None, None, :], seen,
                         other=0).to(tl.float32)
        y = tl.sum(window * weights, 0)
        if bias is not None:
            y += tl.load(bias + columns, inside, other=0).to(tl.float32)[None, :]
        y, slope = activate(y, ACTIVATION)
        if HEADS > 0:
            scale = tl.where(normed, tl.rsqrt(tl.sum(y * y, 1) + EPS), 1)[:, None]
            y *= scale
        own, written = places.to(tl.int64)[:, None] * WIDTH + columns[None, :], real[:, None] & inside[None, :]
        if dy is not None:
            upstream = tl.load(dy + own, written, other=0).to(tl.float32)
            if HEADS > 0:
                upstream = (upstream - y * tl.where(normed, tl.sum(upstream * y, 1), 0)[:, None]) * scale
            y = upstream * slope
            if partial is not None:
                dweights, dbias = dweights + window * y[None, :, :], dbias + y
        tl.store(out + own, y, written)
    if partial is not None:
        mine, taps = partial + walker.to(tl.int64) * (WIDTH * (TAPS + 1)), TAPS - 1 - tl.arange(0, PADDED)[:, None]
        tl.store(mine + columns[None, :] * TAPS + taps, tl.sum(dweights, 1), inside[None, :] & (taps >= 0))
        tl.store(mine + WIDTH * TAPS + columns, tl.sum(dbias, 0), inside)


@triton.jit(**_UNSPECIALISED)
def causal_conv_spread(
    dx: tl.tensor, stride: tl.tensor, dy: tl.tensor, weight: tl.tensor, starts: tl.tensor, rows_apart: tl.tensor,
    tokens_apart: tl.tensor, count: tl.tensor, length: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    columns, inside, _, weights, walker, walkers = _columns(weight, WIDTH, 0, 0, TAPS, PADDED, BLOCK)
    ahead = tl.arange(0, PADDED)[:, None, None]
    for tile in range(walker, tiles_over(count, ROWS), walkers):
        places = tile * ROWS + tl.arange(0, ROWS)
        readers = tl.minimum(places[None, :, None] + ahead, count - 1)
        reach = readers % length - start_of(starts, rows_apart, tokens_apart, readers // length, readers % length)
        seen = (places[None, :, None] + ahead < count) & (ahead <= tl.minimum(reach, TAPS - 1)) & inside[None, None, :]
        window = tl.load(dy + readers.to(tl.int64) * WIDTH + columns[None, None, :], seen, other=0).to(tl.float32)
        tl.store(dx + places.to(tl.int64)[:, None] * stride + columns[None, :], tl.sum(window * weights, 0),
                 (places < count)[:, None] & inside[None, :])


def _plan(x: Tensor, weight: Tensor, heads: Heads) -> tuple[int, int, dict[str, int]]:
    """The programs across, those that share each one's tokens, and the options."""
    (count, width), (normed, size), taps = x.shape, heads, weight.shape[-1]
    rows, block, warps, programs = conv_tile(width, size, taps, x.device)
    blocks = normed + cdiv(width - normed * size, block)
    options = {"TAPS": taps, "PADDED": power_of_two(taps), "ROWS": rows, "BLOCK": block, "num_warps": warps}
    return blocks, min(cdiv(count, rows), cdiv(programs, blocks)), options


def _output(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@opaque(_output)
def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, starts: Tensor | None, length: int, activation: str,
    heads: int, size: int,
) -> Tensor:
    """The weight is contiguous, with each channel's taps last. `length` is the number of tokens in a row."""
    out, (blocks, walkers, options) = _output(x), _plan(x, weight, (heads, size))
    launch(causal_conv, blocks * walkers, x.device, out, None, None, x, x.stride(0), weight, bias, *starts_of(starts),
           len(x), length, activation, x.shape[1], heads, size, **options)
    return out


def backward_into(
    dx: Tensor, scratch: Tensor, dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, starts: Tensor | None,
    length: int, activation: str, heads: Heads, trains: bool,
) -> Tensor | None:
    """`scratch` may be `dy` itself. If it `trains`, returns the weight's gradient and then the bias's, flat in fp32."""
    (count, width), (blocks, walkers, options) = x.shape, _plan(x, weight, heads)
    partial = x.new_empty(walkers, weight.numel() + width, dtype=torch.float32) if trains else None
    launch(causal_conv, blocks * walkers, x.device, scratch, partial, dy, x, x.stride(0), weight, bias,
           *starts_of(starts), count, length, activation, width, *heads, **options)
    blocks, walkers, options = _plan(x, weight, (0, 0))
    launch(causal_conv_spread, blocks * walkers, x.device, dx, dx.stride(0), scratch, weight, *starts_of(starts), count,
           length, width, **options)
    return None if partial is None else sum_rows(partial, torch.float32)


def _gradients(dy: Tensor, x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _output(x), x.new_empty(weight.numel() + x.shape[1], dtype=torch.float32)


@opaque(_gradients)
def backward(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, starts: Tensor | None, length: int, activation: str
) -> tuple[Tensor, Tensor]:
    dx = _output(x)
    sums = backward_into(dx, _output(x), dy.contiguous(), x, weight, bias, starts, length, activation, (0, 0), True)
    return dx, sums  # type: ignore[return-value]
