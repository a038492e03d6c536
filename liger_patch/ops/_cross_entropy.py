from collections.abc import Callable
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from liger_patch import kernels
from liger_patch.ops import _checks as check
from liger_patch.ops._dispatch import define, first_order_only, present, select

Settings = tuple[int, float, float | None, float]  # ignore_index, label_smoothing, softcap, z_loss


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
) -> Tensor:
    """The fp32 loss of logits `[..., V]` against class indices `[...]`.

    `softcap` first turns the logits into `softcap * tanh(logits / softcap)`. `z_loss` adds that multiple of each row's
    squared log-sum-exp. `num_items_in_batch` replaces the count of labels by which a mean divides.
    """
    op = "cross_entropy"
    check.rows(op, "logits", logits)
    settings = checked_settings(op, ignore_index, label_smoothing, softcap, z_loss, reduction, num_items_in_batch)
    check.tensor(op, "labels", labels, logits.shape[:-1], check.INTEGERS)
    run = select(op, traits_of(settings), logits=logits, labels=labels)
    safe, refuse_bad_labels = screened(op, labels, logits.shape[-1], ignore_index)
    losses = run(logits.reshape(labels.numel(), logits.shape[-1]), safe, *settings)
    loss = reduced(losses if reduction == "none" else losses.sum(), labels, ignore_index, reduction, num_items_in_batch)
    refuse_bad_labels()
    return loss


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


def traits_of(settings: Settings) -> tuple[str, ...]:
    return present(label_smoothing=settings[1] > 0, softcap=settings[2], z_loss=settings[3] > 0)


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


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, settings: Settings) -> Tensor:
        losses, summary = kernels.cross_entropy.forward(logits, labels, *settings)
        ctx.save_for_backward(summary, logits, labels)
        ctx.settings = settings
        return losses

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("cross_entropy")
        summary, logits, labels = ctx.saved_tensors
        return kernels.cross_entropy.backward(dloss, summary, logits, labels, *ctx.settings), None, None


TRAITS = ("label_smoothing", "softcap", "z_loss")
define("cross_entropy", lambda logits, labels, *settings: _CrossEntropy.apply(logits, labels, settings), TRAITS)
