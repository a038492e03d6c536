"""The losses, per row or summed (`liger_patch.ops` divides), and the log-probabilities of tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch.reference.precision import widened

PerToken = tuple[Tensor, Tensor | None, Tensor | None]  # log-probabilities; entropy and arg-max if asked for


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    class_weight: Tensor | None = None,
    statistics: bool = False,
) -> Any:
    """The loss of each row of `[N,V]` logits. `class_weight` does not weigh the z-loss.

    With `statistics`, each row's log-sum-exp and arg-max follow. They have no gradient, and any value if ignored.
    """
    capped = _capped(logits, softcap)
    loss = F.cross_entropy(
        capped, labels, class_weight, ignore_index=ignore_index, label_smoothing=label_smoothing, reduction="none"
    )
    if z_loss:
        loss = loss + (z_loss * capped.logsumexp(-1).square()).where(labels != ignore_index, 0)
    return (loss, capped.detach().logsumexp(-1), logits.argmax(-1)) if statistics else loss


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
    class_weight: Tensor | None = None,
    statistics: bool = False,
) -> Any:
    """`hidden` is `[N,H]`; the product is formed in its dtype. The `statistics` are never summed."""
    logits = F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype))
    result = cross_entropy(logits, labels, ignore_index, label_smoothing, softcap, z_loss, class_weight, statistics)
    if not summed:
        return result
    return (result[0].sum(), *result[1:]) if statistics else result.sum()


def cross_entropy_to_gradient(
    logits: Tensor,
    labels: Tensor,
    scale: Tensor | None,
    label_smoothing: float,
    softcap: float | None,
    z_loss: float,
    *,
    class_weight: Tensor | None,
    statistics: bool,
) -> tuple[Tensor, ...]:
    """The rows' losses and `statistics`. Given a `scale` per row, it also turns `logits` into their gradient times it.

    The gradient is written out by hand, because this runs below autograd.
    """
    capped = _capped(logits, softcap)
    logs, labelled = capped.log_softmax(-1), labels[:, None]
    # The target has `own` at the label, and `spread` at every class. Without class weights its mass is 1.
    own: Any = 1 - label_smoothing
    spread: Any = label_smoothing / logits.shape[1]
    mass: Any = 1
    if class_weight is not None:
        mass = own = own * class_weight[labelled]
    if class_weight is not None and label_smoothing:  # without it, a class that is no label may weigh infinitely much
        spread = spread * class_weight
        mass = own + spread.sum()
    loss = -(own * logs.gather(1, labelled))[:, 0]
    if label_smoothing:
        loss = loss - label_smoothing * (logs if class_weight is None else logs * class_weight).mean(-1)
    if z_loss or statistics:
        log_total = capped.logsumexp(-1)
    if z_loss:
        loss, mass = loss + z_loss * log_total.square(), mass + 2 * z_loss * log_total[:, None]
    results = (loss, log_total, logits.argmax(-1)) if statistics else (loss,)
    if scale is not None:
        gradient = logs.exp_()
        if isinstance(mass, Tensor):
            gradient *= mass
        if label_smoothing:
            gradient -= spread
        gradient.scatter_(1, labelled, gradient.gather(1, labelled) - own)
        if softcap is not None:
            gradient *= 1 - (capped / softcap).square()
        torch.mul(gradient, scale[:, None], out=logits)
    return results


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignore_index: int = -100,
    temperature: float = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
    argmax: bool = False,
) -> PerToken:
    """For each row of `[N,H]` hidden states. An ignored row gives 0, 0 and -1."""
    logits = F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype))
    ignored = labels == ignore_index
    logs = (_capped(logits, softcap) / temperature).log_softmax(-1)
    return (
        logs.gather(1, labels.masked_fill(ignored, 0)[:, None])[:, 0].masked_fill(ignored, 0),
        (-_weighted(logs).sum(-1)).masked_fill(ignored, 0) if entropy else None,
        logits.argmax(-1).masked_fill(ignored, -1) if argmax else None,
    )


def logprobs_to_gradient(
    logits: Tensor,
    labels: Tensor,
    dlogprobs: Tensor | None,
    dentropy: Tensor | None,
    temperature: float,
    softcap: float | None,
    entropy: bool,
    argmax: bool,
) -> PerToken:
    """The rows' results. Given their gradients, it also turns `logits` into their own, times the temperature.

    That factor keeps a low temperature from overflowing fp16. `dentropy` needs `entropy`.
    """
    capped = _capped(logits, softcap)
    logs = (capped if temperature == 1 else capped / temperature).log_softmax(-1)
    results = (
        logs.gather(1, labels[:, None])[:, 0],
        -_weighted(logs).sum(-1) if entropy else None,
        logits.argmax(-1) if argmax else None,
    )
    if dlogprobs is not None:
        gradient = -logs.exp()
        gradient[torch.arange(len(labels), device=labels.device), labels] += 1
        gradient *= dlogprobs[:, None]
        if dentropy is not None and results[1] is not None:
            gradient -= dentropy[:, None] * (_weighted(logs) + logs.exp() * results[1][:, None])
        if softcap is not None:
            gradient *= 1 - (capped / softcap).square()
        logits.copy_(gradient)
    return results


def _capped(logits: Tensor, softcap: float | None) -> Tensor:
    return widened(logits) if softcap is None else torch.tanh(widened(logits) / softcap) * softcap


def _weighted(logs: Tensor) -> Tensor:
    """`p * log(p)`, which is 0 for a class that is masked out."""
    return logs.exp() * logs.masked_fill(logs == -torch.inf, 0)
