"""The label's log-probability, the entropy and the arg-max of each row of `[N,V]` logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.cross_entropy import capped, caps_roughly
from liger_patch.kernels.indices import as_index, is_long
from liger_patch.kernels.launcher import cdiv, launch, strided
from liger_patch.kernels.math import LOWEST, exp
from liger_patch.kernels.rows import at
from liger_patch.kernels.tiles import row_tile


@triton.jit
def _times(weight: tl.tensor, score: tl.tensor) -> tl.tensor:
    """A class that is masked out has weight 0 and score -inf, and must add nothing."""
    return tl.where(weight == 0, 0, weight * score)


@triton.jit(do_not_specialize=["count"])
def logprobs_rows(
    logprobs: tl.tensor, entropy: tl.tensor, argmax: tl.tensor, logits: tl.tuple, labels: tl.tensor,
    dlogprobs: tl.tensor, dentropy: tl.tensor, count: tl.tensor, width: tl.tensor, sharpness: tl.tensor,
    softcap: tl.tensor, ROUGH: tl.constexpr, LONG: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real, width = rows < count, as_index(width, LONG)
    label = tl.load(labels + rows, real, other=0)
    picked = capped(tl.load(logits[0] + rows * logits[1] + label * logits[2], real, other=0), softcap, ROUGH)

    # Scores are measured from the top before they are scaled, so that large logits lose no digits.
    top = tl.full([ROWS], LOWEST, tl.float32)
    total, moment = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    best, place = tl.full([ROWS], LOWEST, tl.float32), as_index(tl.zeros([ROWS], tl.int32), LONG)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        within = (columns < width)[None, :]
        raw = tl.load(at(logits, rows, columns), real[:, None] & within, other=0)
        if argmax is not None:  # before the cap, which rounds large logits to one value
            plain = tl.where(within, raw.to(tl.float32), -float("inf"))
            highest = tl.max(plain, 1)
            first = tl.min(tl.where(plain == highest[:, None], tl.arange(0, BLOCK)[None, :], BLOCK), 1)
            place = tl.where(highest > best, start + first, place)
            best = tl.maximum(best, highest)
        values = tl.where(within, capped(raw, softcap, ROUGH), -float("inf"))
        new_top = tl.maximum(top, tl.max(values, 1))
        shift, scores = (top - new_top) * sharpness, (values - new_top[:, None]) * sharpness
        decay, weights = exp(shift), exp(scores)
        if entropy is not None:
            moment = moment * decay + _times(total * decay, shift) + tl.sum(_times(weights, scores), 1)
        total = total * decay + tl.sum(weights, 1)
        top = new_top
    log_total, mean_score = tl.log(total), moment / total
    tl.store(logprobs + rows, (picked - top) * sharpness - log_total, real)
    if entropy is not None:
        tl.store(entropy + rows, log_total - mean_score, real)
    if argmax is not None:
        tl.store(argmax + rows, place, real)

    if dlogprobs is not None:
        upstream, share = tl.load(dlogprobs + rows, real, other=0)[:, None], 1 / total[:, None]
        if dentropy is not None:
            bonus = tl.load(dentropy + rows, real, other=0)[:, None]
        # Last block first: the end of the row is the part most likely to be in the L2 cache still.
        blocks = tl.cdiv(width, BLOCK)
        for block in range(blocks):
            columns = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
            inside = real[:, None] & (columns < width)[None, :]
            raw = tl.load(at(logits, rows, columns), inside, other=0, eviction_policy="evict_first")
            values = capped(raw, softcap, ROUGH)
            scores = (values - top[:, None]) * sharpness
            probabilities = exp(scores) * share
            gradient = upstream * tl.where(columns[None, :] == label[:, None], 1 - probabilities, -probabilities)
            if dentropy is not None:
                gradient -= bonus * _times(probabilities, scores - mean_score[:, None])
            if softcap is not None:
                gradient *= 1 - values * values * (1 / (softcap * softcap))
            tl.store(at(logits, rows, columns), gradient, inside, eviction_policy="evict_first")


def to_gradient(
    logits: Tensor, labels: Tensor, dlogprobs: Tensor | None, dentropy: Tensor | None,
    temperature: float, softcap: float | None, entropy: bool, argmax: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """As `reference.loss.logprobs_to_gradient`. The vectors are contiguous, and every label is a class."""
    count, width = logits.shape
    logprobs = logits.new_empty(count, dtype=torch.float32)
    outputs = logprobs, torch.empty_like(logprobs) if entropy else None, torch.empty_like(labels) if argmax else None
    tile = row_tile("cross_entropy", width, logits.device)
    launch(logprobs_rows, cdiv(count, tile.rows), logits.device, *outputs, strided(logits), labels, dlogprobs, dentropy,
           count, width, 1 / temperature, softcap, caps_roughly(logits, softcap), is_long(width), **tile.options)
    return outputs
