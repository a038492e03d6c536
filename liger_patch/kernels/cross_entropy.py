"""Cross-entropy of `[N,V]` logits, with softcap, label smoothing and z-loss."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.indices import as_index, is_long
from liger_patch.kernels.launcher import cdiv, launch, opaque, strided
from liger_patch.kernels.math import LOWEST, exp, reciprocal, tanh
from liger_patch.kernels.rows import at, element_tile
from liger_patch.kernels.tiles import row_tile

LARGEST_ROUGH_CAP = 128.0


def caps_roughly(logits: Tensor, softcap: float | None) -> bool:
    """The rough form is a third faster and off by about 1e-7 caps, which only 16-bit logits and a small cap hide."""
    return softcap is not None and softcap <= LARGEST_ROUGH_CAP and logits.dtype != torch.float32


@triton.jit
def capped(logits: tl.tensor, softcap: tl.tensor, ROUGH: tl.constexpr) -> tl.tensor:
    values = logits.to(tl.float32)
    if ROUGH:
        values = softcap - 2 * softcap * reciprocal(exp(values * (2 / softcap)) + 1)
    elif softcap is not None:
        values = softcap * tanh(values * (1 / softcap))
    return values


@triton.jit
def _gradient(
    logits: tl.tensor, is_label: tl.tensor, top: tl.tensor, log_total: tl.tensor, width: tl.tensor,
    smoothing: tl.tensor, softcap: tl.tensor, z_loss: tl.tensor, ROUGH: tl.constexpr,
) -> tl.tensor:
    # The log-sum-exp stays in two parts: their sum would round to the last place of the largest logit.
    logits = capped(logits, softcap, ROUGH)
    gradient = exp(logits - top) * (exp(-log_total) * (1 + 2 * z_loss * (top + log_total)))
    if smoothing is not None:
        gradient -= tl.where(is_label, 1 - smoothing, 0) + smoothing / width
    else:
        gradient = tl.where(is_label, gradient - 1, gradient)
    if softcap is not None:
        gradient *= 1 - logits * logits * (1 / (softcap * softcap))
    return gradient


@triton.jit(do_not_specialize=["count", "ignore_index"])
def cross_entropy_forward(
    loss: tl.tensor, summary: tl.tensor, logits: tl.tuple, labels: tl.tuple, gradient_scale: tl.tuple,
    count: tl.tensor, width: tl.tensor, ignore_index: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor,
    z_loss: tl.tensor, ROUGH: tl.constexpr, LONG: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    rows, width = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), as_index(width, LONG)
    label = tl.load(labels[0] + rows * labels[1], rows < count, other=0)
    counted = (rows < count) & (label != ignore_index)
    known = counted & (label >= 0) & (label < width)
    picked = tl.load(logits[0] + rows * logits[1] + label * logits[2], known, other=float("nan"))
    picked = capped(picked, softcap, ROUGH)

    top = tl.full([ROWS], LOWEST, tl.float32)
    total, plain_sum = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = counted[:, None] & (columns < width)[None, :]
        values = capped(tl.load(at(logits, rows, columns), inside, other=0), softcap, ROUGH)
        if smoothing is not None:
            plain_sum += tl.sum(values, 1)
        values = tl.where((columns < width)[None, :], values, -float("inf"))
        new_top = tl.maximum(top, tl.max(values, 1))
        total = total * exp(top - new_top) + tl.sum(exp(values - new_top[:, None]), 1)
        top = new_top
    log_total = tl.log(total)
    value = top - picked
    if smoothing is not None:
        value = (1 - smoothing) * value + smoothing * (top - plain_sum / width)
    value += log_total + z_loss * (top + log_total) * (top + log_total)
    tl.store(loss + rows, tl.where(counted, value, 0), rows < count)
    if summary is not None:
        tl.store(summary + 2 * rows, top, rows < count)
        tl.store(summary + 2 * rows + 1, log_total, rows < count)

    if gradient_scale is not None:
        scale = tl.load(gradient_scale[0] + rows * gradient_scale[1], rows < count, other=0)
        # Last block first: the end of the row is the part most likely to be in the L2 cache still.
        blocks = tl.cdiv(width, BLOCK)
        for block in range(blocks):
            columns = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
            inside = counted[:, None] & (columns < width)[None, :]
            values = tl.load(at(logits, rows, columns), inside, other=0, eviction_policy="evict_first")
            gradient = _gradient(values, columns[None, :] == label[:, None], top[:, None], log_total[:, None], width,
                                 smoothing, softcap, z_loss, ROUGH)
            tl.store(at(logits, rows, columns), gradient * scale[:, None], inside, eviction_policy="evict_first")


@triton.jit(do_not_specialize=["count", "ignore_index"])
def cross_entropy_backward(
    dlogits: tl.tuple, dloss: tl.tuple, summary: tl.tensor, logits: tl.tuple, labels: tl.tuple,
    count: tl.tensor, width: tl.tensor, ignore_index: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor,
    z_loss: tl.tensor, ROUGH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    rows, columns, inside = element_tile(count, width, ROWS, BLOCK)
    values = tl.load(at(logits, rows, columns), inside, other=0)
    label = tl.load(labels[0] + rows * labels[1], rows < count, other=0)[:, None]
    top = tl.load(summary + 2 * rows, rows < count, other=0)[:, None]
    log_total = tl.load(summary + 2 * rows + 1, rows < count, other=0)[:, None]
    upstream = tl.load(dloss[0] + rows * dloss[1], rows < count, other=0)[:, None]
    gradient = _gradient(values, columns[None, :] == label, top, log_total, width, smoothing, softcap, z_loss, ROUGH)
    tl.store(at(dlogits, rows, columns), tl.where(label != ignore_index, gradient * upstream, 0), inside)


def _losses(
    logits: Tensor, labels: Tensor, summary: Tensor | None, gradient_scale: Tensor | None,
    ignore_index: int, smoothing: float, softcap: float | None, z_loss: float,
) -> Tensor:
    (count, width), loss = logits.shape, logits.new_empty(len(logits), dtype=torch.float32)
    tile = row_tile("cross_entropy", width, logits.device)
    launch(cross_entropy_forward, cdiv(count, tile.rows), logits.device, loss, summary, strided(logits),
           strided(labels), strided(gradient_scale), count, width, ignore_index, smoothing or None, softcap, z_loss,
           caps_roughly(logits, softcap), is_long(width), **tile.options)
    return loss


@opaque(lambda logits, *_: tuple(logits.new_empty(logits.shape[0], *s, dtype=torch.float32) for s in ((), (2,))))
def forward(
    logits: Tensor, labels: Tensor, ignore_index: int, smoothing: float, softcap: float | None, z_loss: float
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the summary of the row that `backward` needs."""
    summary = logits.new_empty(len(logits), 2, dtype=torch.float32)
    return _losses(logits, labels, summary, None, ignore_index, smoothing, softcap, z_loss), summary


@opaque(lambda dloss, summary, logits, *_: logits.new_empty(logits.shape))
def backward(
    dloss: Tensor, summary: Tensor, logits: Tensor, labels: Tensor,
    ignore_index: int, smoothing: float, softcap: float | None, z_loss: float,
) -> Tensor:
    (count, width), dlogits = logits.shape, logits.new_empty(logits.shape)
    tile = row_tile("cross_entropy_backward", width, logits.device)
    launch(cross_entropy_backward, cdiv(count, tile.rows) * cdiv(width, tile.block), logits.device, strided(dlogits),
           strided(dloss), summary, strided(logits), strided(labels), count, width, ignore_index, smoothing or None,
           softcap, z_loss, caps_roughly(logits, softcap), **tile.options)
    return dlogits


def to_gradient(
    logits: Tensor, labels: Tensor, scale: Tensor | None, smoothing: float, softcap: float | None, z_loss: float
) -> Tensor:
    """The rows' losses. Given a `scale` per row, it also turns `logits` into their gradient times that scale."""
    return _losses(logits, labels, None, scale, -1, smoothing, softcap, z_loss)


@triton.jit
def scale_and_cast(out: tl.tensor, x: tl.tensor, factor: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + index, index < count).to(tl.float32)
    tl.store(out + index, tl.where(values == 0, 0, values * tl.load(factor)), index < count)


@opaque(lambda x, factor, dtype: x.new_empty(x.shape, dtype=dtype))
def scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """`(x * factor).to(dtype)` in one pass. Zeros stay zeros: a step with no label divides its loss by 0."""
    out, tile = x.new_empty(x.shape, dtype=dtype), row_tile("glu", 1, x.device)
    launch(scale_and_cast, cdiv(x.numel(), tile.rows), x.device, out, x.contiguous(), factor, x.numel(), tile.rows)
    return out
