from collections.abc import Callable
from typing import Any, NamedTuple, SupportsFloat

import torch
from torch import Tensor

from liger_patch import kernels
from liger_patch.ops import _checks as check
from liger_patch.ops._dispatch import define, first_order_only, present, select

Settings = tuple[int, float, float | None, float]  # ignore_index, label_smoothing, softcap, z_loss


class Asked(NamedTuple):
    """What a call returns beside its loss."""

    z_loss: bool = False
    token_accuracy: bool = False
    predicted_tokens: bool = False


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    num_items_in_batch: Tensor | float | None = None,
    class_weight: Tensor | None = None,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
) -> Any:
    """The fp32 loss of logits `[..., V]` against class indices `[...]`.

    `softcap` first turns the logits into `softcap * tanh(logits / softcap)`. `z_loss` adds that multiple of each row's
    squared log-sum-exp. `class_weight` `[V]` is torch's `weight`, and leaves the z-loss as it is. `num_items_in_batch`
    replaces the count of labels, or their total weight, by which a mean divides.

    With any `return_` keyword the result is a tuple: the loss, then what was asked for, in the keywords' order and
    without gradients. The z-loss is its share of the loss. The accuracy is the share of labels that the arg-max hits,
    or 0 or 1 for each row with `reduction="none"`. An ignored row's predicted token is -1.
    """
    op = "cross_entropy"
    check.rows(op, "logits", logits)
    settings = checked_settings(op, ignore_index, label_smoothing, softcap, z_loss, reduction, num_items_in_batch)
    check.tensor(op, "labels", labels, logits.shape[:-1], check.INTEGERS)
    class_weight = checked_class_weight(op, class_weight, logits.shape[-1], logits.dtype)
    asked = Asked(return_z_loss, return_token_accuracy, return_predicted_tokens)
    traits = traits_of(settings, class_weight, asked)
    run = select(op, traits, logits=logits, labels=labels, class_weight=class_weight)
    safe, refuse_bad_labels = screened(op, labels, logits.shape[-1], ignore_index)
    if class_weight is not None and reduction == "mean" and num_items_in_batch is None:
        class_weight = normalised(class_weight, safe, ignore_index)
    result = run(logits.reshape(labels.numel(), logits.shape[-1]), safe, *settings, *extras(class_weight, asked))
    losses, *statistics = result if any(asked) else (result,)
    loss = losses if reduction == "none" else losses.sum()
    result = finished(loss, statistics, asked, labels, settings, reduction, num_items_in_batch)
    refuse_bad_labels()
    return result


def checked_settings(
    op: str,
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None,
    z_loss: float,
    reduction: str,
    num_items_in_batch: Tensor | float | None,
) -> Settings:
    check.integer(op, "ignore_index", ignore_index, *check.INT64_RANGE)
    if isinstance(num_items_in_batch, Tensor):
        if num_items_in_batch.numel() != 1:
            raise ValueError(
                f"{op}: num_items_in_batch has shape {list(num_items_in_batch.shape)}; expected one number"
            )
    elif num_items_in_batch is not None and not isinstance(num_items_in_batch, (int, float, SupportsFloat)):
        raise TypeError(f"{op}: num_items_in_batch is a {type(num_items_in_batch).__name__}; expected a number")
    check.one_of(op, "reduction", reduction, ("mean", "sum", "none"))
    if num_items_in_batch is not None and reduction != "mean":
        raise ValueError(f"{op}: num_items_in_batch came with reduction={reduction!r}; it belongs to 'mean'")
    smoothing = check.number(op, "label_smoothing", label_smoothing, 0, 1)
    softcap = check.optional_positive(op, "softcap", softcap)
    return ignore_index, smoothing, softcap, check.number(op, "z_loss", z_loss, 0)


def checked_class_weight(op: str, class_weight: Tensor | None, classes: int, dtype: torch.dtype) -> Tensor | None:
    """The weights in the dtype of the loss."""
    if class_weight is None:
        return None
    check.tensor(op, "class_weight", class_weight, (classes,))
    if class_weight.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{op}: class_weight requires a gradient, which this op lacks; pass class_weight.detach()")
    return class_weight.to(torch.promote_types(dtype, torch.float32))


def weights_of(labels: Tensor, class_weight: Tensor, ignore_index: int) -> Tensor:
    """Each label's weight, or 0 if it is ignored."""
    counted = labels != ignore_index
    return class_weight[labels.where(counted, 0)].where(counted, 0)


def normalised(class_weight: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    """Weights that average 1 over the labels, so that dividing by their count gives torch's weighted mean."""
    counted, total = labels != ignore_index, weights_of(labels, class_weight, ignore_index).sum()
    return class_weight * (counted.sum() / total).where(counted.any(), 1)


def traits_of(settings: Settings, class_weight: Tensor | None, asked: Asked) -> tuple[str, ...]:
    _, smoothing, softcap, z_loss = settings
    return present(
        label_smoothing=smoothing > 0,
        softcap=softcap,
        z_loss=z_loss > 0,
        class_weight=class_weight,
        statistics=any(asked),
    )


def extras(class_weight: Tensor | None, asked: Asked) -> tuple[Any, ...]:
    """An implementation's last two arguments. One that handles neither trait need not take them."""
    return (class_weight, any(asked)) if class_weight is not None or any(asked) else ()


def screened(op: str, labels: Tensor, classes: int, ignore_index: int) -> tuple[Tensor, Callable[[], None]]:
    """Flat labels with any that are out of range ignored, and a function that raises if there were such.

    Calling it after the work is queued keeps the GPU busy while the host waits for the answer.
    """
    labels = labels.flatten().long()
    wrong = (labels != ignore_index) & ((labels < 0) | (labels >= classes))
    answer, arrived = None, None
    if labels.is_cuda and not torch.compiler.is_compiling():
        answer = wrong.any().to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream(labels.device).record_event()

    def refuse() -> None:
        if arrived is not None:
            arrived.synchronize()
        if answer is None or answer:
            check.in_range(
                op, "labels", labels, wrong, lambda: f"0 to {classes - 1}, or the ignore_index {ignore_index}"
            )

    return labels.masked_fill(wrong, ignore_index), refuse


def reduced(
    loss: Tensor, labels: Tensor, ignore_index: int, reduction: str, num_items_in_batch: Tensor | float | None
) -> Tensor:
    """Finish a loss that is per row for "none" and summed otherwise."""
    if reduction != "mean":
        return loss.view(labels.shape) if reduction == "none" else loss
    if num_items_in_batch is not None:
        return loss / (
            num_items_in_batch.to(loss.device) if torch.is_tensor(num_items_in_batch) else num_items_in_batch
        )
    # With no label at all, torch gives NaN and gradients of zero. Dividing by the count would make them NaN too.
    count = (labels != ignore_index).sum()
    return loss / count.clamp(min=1) + torch.where(count == 0, torch.nan, 0.0).to(loss.dtype)


def finished(
    loss: Tensor,
    statistics: list[Tensor],
    asked: Asked,
    labels: Tensor,
    settings: Settings,
    reduction: str,
    num_items_in_batch: Tensor | float | None,
) -> Any:
    """What an op returns, from a loss as `reduced` takes it, and the rows' log-sum-exp and arg-max if any is asked."""
    ignore_index, _, _, z_loss = settings
    loss = reduced(loss, labels, ignore_index, reduction, num_items_in_batch)
    if not any(asked):
        return loss
    log_total, argmax = (x.view(labels.shape) for x in statistics)
    results, counted, per_row = [loss], labels != ignore_index, reduction == "none"
    if asked.z_loss:
        share = (z_loss * log_total.square()).where(counted, 0)
        results.append(reduced(share if per_row else share.sum(), labels, ignore_index, reduction, num_items_in_batch))
    if asked.token_accuracy:
        hits = ((argmax == labels) & counted).to(loss.dtype)
        results.append(hits if per_row else hits.sum() / counted.sum().clamp(min=1))
    if asked.predicted_tokens:
        results.append(argmax.where(counted, -1))
    return tuple(results)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, settings: Settings, class_weight: Tensor | None, statistics: bool
    ) -> Any:
        losses, summary, *argmax = kernels.cross_entropy.forward(logits, labels, *settings, class_weight, statistics)
        ctx.save_for_backward(summary, logits, labels, class_weight)
        ctx.settings = settings
        if not statistics:
            return losses
        ctx.mark_non_differentiable(log_total := summary.sum(1))
        return losses, log_total, *argmax

    @staticmethod
    def backward(ctx: Any, dloss: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("cross_entropy")
        summary, logits, labels, class_weight = ctx.saved_tensors
        settings: Settings = ctx.settings
        return kernels.cross_entropy.backward(dloss, summary, logits, labels, *settings, class_weight), *[None] * 4


def _on_triton(logits: Tensor, labels: Tensor, *rest: Any) -> Any:
    return _CrossEntropy.apply(logits, labels, rest[:4], *(rest[4:] or (None, False)))


TRAITS = ("label_smoothing", "softcap", "z_loss", "class_weight", "statistics")
define("cross_entropy", _on_triton, TRAITS)
