"""The divergence between two models' `[N,V]` logits, and its gradient in the place of the student's.

With q for the student, p for the teacher and m = beta p + (1 - beta) q, the gradient by the softmax's input is

    forward  KL(p, q)                               q - p
    reverse  KL(q, p)                               q (log(q / p) - KL(q, p))
    mixed    beta KL(p, m) + (1 - beta) KL(q, m)    (1 - beta) q (log(q / m) - KL(q, m))

One pass finds both softmaxes and, on the way, either KL. The mixture needs the finished softmaxes, and so a pass of
its own. A last pass writes the gradient. Each starts where the one before ended, which the L2 cache still holds.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.cross_entropy import capped, caps_roughly
from liger_patch.kernels.indices import as_index, is_long
from liger_patch.kernels.launcher import cdiv, launch, strided
from liger_patch.kernels.math import LOWEST, exp, log
from liger_patch.kernels.rows import at
from liger_patch.kernels.tiles import row_tile, walk


def form_of(beta: float) -> tuple[float, float, str]:
    """The teacher's and the student's share of the mixture, and the kind. In fp32, 1 - beta would lose digits."""
    return beta, 1 - beta, "forward" if beta == 0 else "reverse" if beta == 1 else "mixed"


@triton.jit
def weighted(probability: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Their product. A class of probability 0 adds nothing, though its log is infinite."""
    return tl.where(probability == 0, 0, probability * value)


@triton.jit
def over_mixture(log_q: tl.tensor, log_p: tl.tensor, p_share: tl.tensor, q_share: tl.tensor) -> tl.tuple:
    """log(q / m) and log(p / m). They come from the ratio of q and p, since m itself may underflow."""
    gap = log_p - log_q
    ratio = exp(-tl.abs(gap))
    m_over_larger = log(tl.where(gap > 0, p_share + q_share * ratio, q_share + p_share * ratio))
    return -tl.maximum(gap, 0) - m_over_larger, tl.minimum(gap, 0) - m_over_larger


@triton.jit
def _logits(
    matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor, softcap: tl.tensor,
    ROUGH: tl.constexpr, EVICT: tl.constexpr = None,
) -> tl.tensor:
    values = capped(tl.load(at(matrix, rows, columns), inside, -float("inf"), eviction_policy=EVICT), softcap, ROUGH)
    if softcap is not None:
        values = tl.where(inside, values, -float("inf"))
    return values


@triton.jit
def _softmax_step(values: tl.tensor, top: tl.tensor, total: tl.tensor, coldness: tl.tensor) -> tl.tuple:
    """The running maximum and sum after one more block, and that block's terms of the sum."""
    new_top = tl.maximum(top, tl.max(values, 1, keep_dims=True))
    terms = exp((values - new_top) * coldness)
    return new_top, total * exp((top - new_top) * coldness) + tl.sum(terms, 1, keep_dims=True), terms


@triton.jit
def _gap_step(
    gaps: tl.tensor, total: tl.tensor, terms: tl.tensor, gap: tl.tensor, drop: tl.tensor, other_drop: tl.tensor,
    coldness: tl.tensor,
) -> tl.tensor:
    """The running sum of one model's terms times its `gap` to the other, with each logit taken from its own maximum.

    That keeps an offset between the models from cancelling. The earlier logits drop as the maxima rise.
    """
    decay = exp(drop * coldness)
    return weighted(decay, gaps) + total * decay * (drop - other_drop) + tl.sum(weighted(terms, gap), 1, keep_dims=True)


@triton.jit(do_not_specialize=["count"])
def divergence_rows(
    loss: tl.tensor, student: tl.tuple, teacher: tl.tuple, gradient_scale: tl.tuple, count: tl.tensor,
    width: tl.tensor, coldness: tl.tensor, softcap: tl.tensor, teacher_softcap: tl.tensor, p_share: tl.tensor,
    q_share: tl.tensor, KIND: tl.constexpr, ROUGH: tl.constexpr, TEACHER_ROUGH: tl.constexpr, LONG: tl.constexpr,
    STAGES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    rows, width = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), as_index(width, LONG)
    real, blocks = (rows < count)[:, None], tl.cdiv(width, BLOCK)

    s_top, t_top = tl.full([ROWS, 1], LOWEST, tl.float32), tl.full([ROWS, 1], LOWEST, tl.float32)
    s_total, t_total = tl.zeros([ROWS, 1], tl.float32), tl.zeros([ROWS, 1], tl.float32)
    gaps = tl.zeros([ROWS, 1], tl.float32)
    for block in tl.range(blocks, num_stages=STAGES):
        columns = block * BLOCK + tl.arange(0, BLOCK)
        inside = real & (columns < width)[None, :]
        s = _logits(student, rows, columns, inside, softcap, ROUGH)
        t = _logits(teacher, rows, columns, inside, teacher_softcap, TEACHER_ROUGH)
        s_next, s_sum, s_terms = _softmax_step(s, s_top, s_total, coldness)
        t_next, t_sum, t_terms = _softmax_step(t, t_top, t_total, coldness)
        gap = (t - t_next) - (s - s_next)
        if KIND == "forward":
            gaps = _gap_step(gaps, t_total, t_terms, gap, t_top - t_next, s_top - s_next, coldness)
        elif KIND == "reverse":
            gaps = _gap_step(gaps, s_total, s_terms, -gap, s_top - s_next, t_top - t_next, coldness)
        s_top, s_total, t_top, t_total = s_next, s_sum, t_next, t_sum
    s_log, t_log = tl.log(s_total), tl.log(t_total)

    if KIND == "forward":
        value = gaps / t_total * coldness + tl.log(s_total / t_total)
    elif KIND == "reverse":
        value = gaps / s_total * coldness + tl.log(t_total / s_total)
    else:
        q_part, p_part = tl.zeros([ROWS, 1], tl.float32), tl.zeros([ROWS, 1], tl.float32)
        for block in tl.range(blocks, num_stages=STAGES):
            columns = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
            inside = real & (columns < width)[None, :]
            log_q = (_logits(student, rows, columns, inside, softcap, ROUGH) - s_top) * coldness - s_log
            log_p = (_logits(teacher, rows, columns, inside, teacher_softcap, TEACHER_ROUGH) - t_top) * coldness - t_log
            q_over_m, p_over_m = over_mixture(log_q, log_p, p_share, q_share)
            q_part += tl.sum(weighted(exp(log_q), q_over_m), 1, keep_dims=True)
            p_part += tl.sum(weighted(exp(log_p), p_over_m), 1, keep_dims=True)
        value = q_share * q_part + p_share * p_part
    tl.store(loss + rows[:, None], value, real)

    if gradient_scale is not None:
        scale = tl.load(gradient_scale[0] + rows[:, None] * gradient_scale[1], real, other=0)
        for block in tl.range(blocks, num_stages=STAGES):
            columns = (block if KIND == "mixed" else blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
            inside = real & (columns < width)[None, :]
            s = _logits(student, rows, columns, inside, softcap, ROUGH, "evict_first")
            t = _logits(teacher, rows, columns, inside, teacher_softcap, TEACHER_ROUGH, "evict_first")
            log_q, log_p = (s - s_top) * coldness - s_log, (t - t_top) * coldness - t_log
            if KIND == "forward":
                gradient = exp(log_q) - exp(log_p)
            elif KIND == "reverse":
                gradient = weighted(exp(log_q), log_q - log_p - value)
            else:
                gradient = q_share * weighted(exp(log_q), over_mixture(log_q, log_p, p_share, q_share)[0] - q_part)
            if softcap is not None:
                gradient *= 1 - s * s * (1 / (softcap * softcap))
            tl.store(at(student, rows, columns), gradient * scale, inside, eviction_policy="evict_first")


def to_gradient(
    logits: Tensor, teacher_logits: Tensor, scale: Tensor | None, beta: float, temperature: float,
    softcap: float | None, teacher_softcap: float | None,
) -> Tensor:
    """The rows' losses. Given a `scale` per row, it also turns `logits` into their gradient times that scale.

    The gradient is also times the temperature, which keeps a low one from overflowing fp16.
    """
    (count, width), loss = logits.shape, logits.new_empty(len(logits), dtype=torch.float32)
    tile = row_tile("divergence_wide", width, logits.device)
    _, stages = walk(tile, count, logits.element_size() + teacher_logits.element_size(), logits.device)
    launch(divergence_rows, cdiv(count, tile.rows), logits.device, loss, strided(logits), strided(teacher_logits),
           strided(scale), count, width, 1 / temperature, softcap, teacher_softcap, *form_of(beta),
           caps_roughly(logits, softcap), caps_roughly(teacher_logits, teacher_softcap), is_long(width), stages,
           **tile.options)
    return loss
