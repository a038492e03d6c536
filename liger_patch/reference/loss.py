"""Both losses come per row, or summed; `liger_patch.ops` divides."""

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch.reference.precision import widened


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """The loss of each row of `[N,V]` logits."""
    logits = widened(logits)
    if softcap is not None:
        logits = torch.tanh(logits / softcap) * softcap
    loss = F.cross_entropy(logits, labels, ignore_index=ignore_index, label_smoothing=label_smoothing, reduction="none")
    if z_loss:
        loss = loss + (z_loss * logits.logsumexp(-1).square()).where(labels != ignore_index, 0)
    return loss


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    summed: bool,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`hidden` is `[N,H]`; the product is formed in its dtype."""
    logits = F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype))
    loss = cross_entropy(logits, labels, ignore_index, label_smoothing, softcap, z_loss)
    return loss.sum() if summed else loss


def cross_entropy_to_gradient(
    logits: Tensor, labels: Tensor, scale: Tensor | None, label_smoothing: float, softcap: float | None, z_loss: float
) -> Tensor:
    """The rows' losses. Given a `scale` per row, it also turns `logits` into their gradient times that scale.

    The gradient is written out by hand, because this runs below autograd.
    """
    loss = cross_entropy(logits, labels, -1, label_smoothing, softcap, z_loss)
    if scale is not None:
        capped = widened(logits) if softcap is None else torch.tanh(widened(logits) / softcap) * softcap
        gradient = capped.softmax(-1)
        if z_loss:
            gradient *= 1 + 2 * z_loss * capped.logsumexp(-1, keepdim=True)
        if label_smoothing:
            gradient -= label_smoothing / logits.shape[1]
        gradient[torch.arange(len(labels), device=labels.device), labels] -= 1 - label_smoothing
        if softcap is not None:
            gradient *= 1 - (capped / softcap).square()
        torch.mul(gradient, scale[:, None], out=logits)
    return loss
