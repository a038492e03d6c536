"""Cross-entropy of `[N,V]` logits, with softcap, label smoothing, z-loss, class weights and the arg-max."""

from typing import Any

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
    logits: tl.tensor, columns: tl.tensor, label: tl.tensor, top: tl.tensor, log_total: tl.tensor,
    weights: tl.tensor, mean_weight: tl.tensor, width: tl.tensor,
    smoothing: tl.tensor, softcap: tl.tensor, z_loss: tl.tensor, ROUGH: tl.constexpr,
) -> tl.tensor:
    """Probabilities times the target's mass, less the target. Without class weights that mass is 1."""
    is_label, own, mass = columns[None, :] == label, 1.0, 1.0
    if weights is not None:
        own = tl.load(weights + label, (label >= 0) & (label < width), other=0)
        mass = own
        if smoothing is not None:
            mass = (1 - smoothing) * own + smoothing * tl.load(mean_weight)
    # The log-sum-exp stays in two parts: their sum would round to the last place of the largest logit.
    logits = capped(logits, softcap, ROUGH)
    gradient = exp(logits - top) * (exp(-log_total) * (mass + 2 * z_loss * (top + log_total)))
    if smoothing is not None:
        spread = smoothing / width
        if weights is not None:
            spread *= tl.load(weights + columns[None, :], (columns < width)[None, :], other=0)
        gradient -= tl.where(is_label, (1 - smoothing) * own, 0) + spread
    else:
        gradient = tl.where(is_label, gradient - own, gradient)
    if softcap is not None:
        gradient *= 1 - logits * logits * (1 / (softcap * softcap))
    return gradient


@triton.jit
def _first_place(
    logits: tl.tuple, rows: tl.tensor, counted: tl.tensor, block: tl.tensor, value: tl.tensor, width: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Where each row first has its `value`, within its `block`. Reading one block again beats searching them all."""
    offsets = tl.arange(0, BLOCK)[None, :]
    columns = block[:, None] * BLOCK + offsets
    pointers = logits[0] + rows[:, None] * logits[1] + columns.to(tl.int64) * logits[2]
    values = tl.load(pointers, counted[:, None] & (columns < width), other=float("nan")).to(tl.float32)
    return block * BLOCK + tl.min(tl.where(values == value[:, None], offsets, BLOCK), 1) % BLOCK  # NaN equals nothing


@triton.jit(do_not_specialize=["count", "ignore_index"])
def cross_entropy_forward(
    loss: tl.tensor, summary: tl.tensor, argmax: tl.tensor, logits: tl.tuple, labels: tl.tuple,
    gradient_scale: tl.tuple, weights: tl.tensor, mean_weight: tl.tensor,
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
    best, best_block = tl.full([ROWS], -float("inf"), tl.float32), as_index(tl.zeros([ROWS], tl.int32), LONG)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        within = (columns < width)[None, :]
        raw = tl.load(at(logits, rows, columns), counted[:, None] & within, other=0)
        if argmax is not None:  # before the cap, which rounds large logits to one value
            highest = tl.max(tl.where(within, raw.to(tl.float32), -float("inf")), 1)
            best_block = tl.where(highest > best, start // BLOCK, best_block)
            best = tl.maximum(best, highest)
        values = capped(raw, softcap, ROUGH)
        if mean_weight is not None:
            plain_sum += tl.sum(values * tl.load(weights + columns[None, :], within, other=0), 1)
        elif smoothing is not None:
            plain_sum += tl.sum(values, 1)
        values = tl.where(within, values, -float("inf"))
        new_top = tl.maximum(top, tl.max(values, 1))
        total = total * exp(top - new_top) + tl.sum(exp(values - new_top[:, None]), 1)
        top = new_top
    log_total = tl.log(total)
    value, own, mean = top - picked + log_total, 1.0, 1.0
    if weights is not None:
        own = tl.load(weights + label, known, other=0)
    if mean_weight is not None:
        mean = tl.load(mean_weight)
    value *= own
    if smoothing is not None:
        value = (1 - smoothing) * value + smoothing * (mean * top - plain_sum / width + mean * log_total)
    value += z_loss * (top + log_total) * (top + log_total)
    tl.store(loss + rows, tl.where(counted, value, 0), rows < count)
    if summary is not None:
        tl.store(summary + 2 * rows, top, rows < count)
        tl.store(summary + 2 * rows + 1, log_total, rows < count)
    if argmax is not None:
        tl.store(argmax + rows, _first_place(logits, rows, counted, best_block, best, width, BLOCK), rows < count)

    if gradient_scale is not None:
        scale = tl.load(gradient_scale[0] + rows * gradient_scale[1], rows < count, other=0)
        # Last block first: the end of the row is the part most likely to be in the L2 cache still.
        blocks = tl.cdiv(width, BLOCK)
        for block in range(blocks):
            columns = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
            inside = counted[:, None] & (columns < width)[None, :]
            values = tl.load(at(logits, rows, columns), inside, other=0, eviction_policy="evict_first")
            gradient = _gradient(values, columns, label[:, None], top[:, None], log_total[:, None], weights,
                                 mean_weight, width, smoothing, softcap, z_loss, ROUGH)
            tl.store(at(logits, rows, columns), gradient * scale[:, None], inside, eviction_policy="evict_first")


@triton.jit(do_not_specialize=["count", "ignore_index"])
def cross_entropy_backward(
    dlogits: tl.tuple, dloss: tl.tuple, summary: tl.tensor, logits: tl.tuple, labels: tl.tuple,
    weights: tl.tensor, mean_weight: tl.tensor,
    count: tl.tensor, width: tl.tensor, ignore_index: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor,
    z_loss: tl.tensor, ROUGH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    rows, columns, inside = element_tile(count, width, ROWS, BLOCK)
    values = tl.load(at(logits, rows, columns), inside, other=0)
    label = tl.load(labels[0] + rows * labels[1], rows < count, other=0)[:, None]
    top = tl.load(summary + 2 * rows, rows < count, other=0)[:, None]
    log_total = tl.load(summary + 2 * rows + 1, rows < count, other=0)[:, None]
    upstream = tl.load(dloss[0] + rows * dloss[1], rows < count, other=0)[:, None]
    gradient = _gradient(values, columns, label, top, log_total, weights, mean_weight, width,
                         smoothing, softcap, z_loss, ROUGH)
    tl.store(at(dlogits, rows, columns), tl.where(label != ignore_index, gradient * upstream, 0), inside)


def _weights(class_weight: Tensor | None, smoothing: float) -> tuple[Tensor | None, Tensor | None]:
    """The class weights as the kernels take them, and their mean where smoothing needs it."""
    if class_weight is None:
        return None, None
    return class_weight.contiguous(), class_weight.mean() if smoothing else None


def _losses(
    logits: Tensor, labels: Tensor, summary: Tensor | None, argmax: Tensor | None, gradient_scale: Tensor | None,
    ignore_index: int, smoothing: float, softcap: float | None, z_loss: float, class_weight: Tensor | None,
) -> Tensor:
    (count, width), loss = logits.shape, logits.new_empty(len(logits), dtype=torch.float32)
    tile = row_tile("cross_entropy", width, logits.device)
    launch(cross_entropy_forward, cdiv(count, tile.rows), logits.device, loss, summary, argmax, strided(logits),
           strided(labels), strided(gradient_scale), *_weights(class_weight, smoothing), count, width, ignore_index,
           smoothing or None, softcap, z_loss, caps_roughly(logits, softcap), is_long(width), **tile.options)
    return loss


def _outputs(logits: Tensor, labels: Tensor, *settings: Any) -> list[Tensor]:
    rows = logits.shape[0]
    loss, summary = logits.new_empty(rows, dtype=torch.float32), logits.new_empty(rows, 2, dtype=torch.float32)
    return [loss, summary, labels.new_empty(rows)] if settings[-1] else [loss, summary]


@opaque(_outputs)
def forward(
    logits: Tensor, labels: Tensor, ignore_index: int, smoothing: float, softcap: float | None, z_loss: float,
    class_weight: Tensor | None, argmax: bool,
) -> list[Tensor]:
    """Each row's loss, the summary of the row that `backward` needs, and its `argmax` if that is asked for.

    The summary's two numbers add up to the row's log-sum-exp.
    """
    summary = logits.new_empty(len(logits), 2, dtype=torch.float32)
    places = labels.new_empty(len(logits)) if argmax else None
    loss = _losses(logits, labels, summary, places, None, ignore_index, smoothing, softcap, z_loss, class_weight)
    return [loss, summary] if places is None else [loss, summary, places]


@opaque(lambda dloss, summary, logits, *_: logits.new_empty(logits.shape))
def backward(
    dloss: Tensor, summary: Tensor, logits: Tensor, labels: Tensor,
    ignore_index: int, smoothing: float, softcap: float | None, z_loss: float, class_weight: Tensor | None,
) -> Tensor:
    (count, width), dlogits = logits.shape, logits.new_empty(logits.shape)
    tile = row_tile("cross_entropy_backward", width, logits.device)
    launch(cross_entropy_backward, cdiv(count, tile.rows) * cdiv(width, tile.block), logits.device, strided(dlogits),
           strided(dloss), summary, strided(logits), strided(labels), *_weights(class_weight, smoothing), count, width,
           ignore_index, smoothing or None, softcap, z_loss, caps_roughly(logits, softcap), **tile.options)
    return dlogits


def to_gradient(
    logits: Tensor, labels: Tensor, scale: Tensor | None, smoothing: float, softcap: float | None, z_loss: float,
    *, class_weight: Tensor | None, statistics: bool,
) -> tuple[Tensor, ...]:
    """As `reference.loss.cross_entropy_to_gradient`."""
    if not statistics:
        return (_losses(logits, labels, None, None, scale, -1, smoothing, softcap, z_loss, class_weight),)
    summary, argmax = logits.new_empty(len(logits), 2, dtype=torch.float32), labels.new_empty(len(logits))
    loss = _losses(logits, labels, summary, argmax, scale, -1, smoothing, softcap, z_loss, class_weight)
    return loss, summary.sum(1), argmax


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
