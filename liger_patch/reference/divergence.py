"""Divergences of a student q from a teacher p: KL(p, q) for `beta` 0, KL(q, p) for 1, and Jensen-Shannon between."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch.reference.loss import _capped
from liger_patch.reference.precision import widened


def linear_divergence(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    counted: Tensor,
    summed: bool,
    beta: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
) -> Tensor:
    """For the `counted` rows of `[N,H]` hidden states. Each product is formed in the dtype of its hidden states."""

    def logs(x: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None) -> Tensor:
        x = x.where(counted[:, None], 0)
        logits = F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
        return (_capped(logits, softcap) / temperature).log_softmax(-1)

    log_q = logs(hidden, weight, bias, softcap)
    log_p = logs(teacher_hidden, teacher_weight, teacher_bias, teacher_softcap)
    losses = logprob_divergence(log_q, log_p, counted, False, beta).sum(-1)
    return losses.sum() if summed else losses


def logprob_divergence(
    student: Tensor, teacher: Tensor, counted: Tensor | None, summed: bool, beta: float, floor: float | None = None
) -> Tensor:
    """Of `[N,V]` log-probabilities, for each element or summed. With a `floor`, `teacher` holds probabilities."""
    log_q, teacher = widened(student), widened(teacher)
    if counted is not None:
        log_q, teacher = log_q.where(counted[:, None], 0), teacher.where(counted[:, None], 0)
    p, log_p = (teacher.exp(), teacher) if floor is None else (teacher, teacher.clamp(min=floor).log())
    if beta == 0:
        terms = _weighted(p, log_p - log_q)
    elif beta == 1:
        terms = _weighted(log_q.exp(), log_q - log_p)
    else:
        log_m = _mixture(log_q, log_p, beta)
        terms = beta * _weighted(p, log_p - log_m) + (1 - beta) * _weighted(log_q.exp(), log_q - log_m)
    if counted is not None:
        terms = terms.where(counted[:, None], 0)
    return terms.sum() if summed else terms


def divergence_to_gradient(
    logits: Tensor,
    teacher_logits: Tensor,
    scale: Tensor | None,
    beta: float,
    temperature: float,
    softcap: float | None,
    teacher_softcap: float | None,
) -> Tensor:
    """The rows' losses. Given a `scale` per row, it also turns `logits` into their gradient times that scale.

    The gradient is also times the temperature. It is written out by hand, because this runs below autograd.
    """
    capped = _capped(logits, softcap)
    log_q, log_p = ((x / temperature).log_softmax(-1) for x in (capped, _capped(teacher_logits, teacher_softcap)))
    losses = logprob_divergence(log_q, log_p, None, False, beta).sum(-1)
    if scale is not None:
        q = log_q.exp()
        if beta == 0:
            gradient = q - log_p.exp()
        else:
            gap = log_q - log_p if beta == 1 else (1 - beta) * (log_q - _mixture(log_q, log_p, beta))
            gradient = _weighted(q, gap - _weighted(q, gap).sum(-1, keepdim=True))
        if softcap is not None:
            gradient *= 1 - (capped / softcap).square()
        torch.mul(gradient, scale[:, None], out=logits)
    return losses


def _weighted(probability: Tensor, value: Tensor) -> Tensor:
    """Their product. A class of probability 0 adds nothing, though its log is infinite."""
    return probability * value.masked_fill(probability == 0, 0)


def _mixture(log_q: Tensor, log_p: Tensor, beta: float) -> Tensor:
    """log(beta p + (1 - beta) q). Where both are -inf its gradient would be NaN, hence the clamp."""
    return torch.logaddexp(log_q.clamp(min=torch.finfo(log_q.dtype).min) + math.log1p(-beta), log_p + math.log(beta))
