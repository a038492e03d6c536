"""The loss of dynamic fine-tuning: each token's loss times its label's probability, taken as a constant."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from liger_patch.ops._cross_entropy import reduced


def with_token_scaling(
    op: Callable[..., Any],
    labels: Tensor,
    *,
    ignore_index: int,
    reduction: str = "mean",
    num_items_in_batch: Tensor | float | None = None,
    return_token_accuracy: bool = False,
    **options: Any,
) -> Any:
    """What `op(labels, ...)`, a cross-entropy with its inputs bound, would return, with each row's loss scaled.

    The probability is read off the loss, so `options` must hold no smoothing, class weights or z-loss.
    """
    result = op(
        labels, ignore_index=ignore_index, reduction="none", return_token_accuracy=return_token_accuracy, **options
    )
    losses, *rest = result if isinstance(result, tuple) else (result,)
    losses = losses * losses.detach().neg().exp()
    if reduction != "none":
        losses = reduced(losses.sum(), labels, ignore_index, reduction, num_items_in_batch)
        if return_token_accuracy:
            rest[0] = rest[0].sum() / (labels != ignore_index).sum().clamp(min=1)
    return (losses, *rest) if rest else losses
