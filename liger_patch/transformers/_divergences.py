"""Liger-Kernel's distillation losses. As there, the target gets no gradient, and a batch with no label has loss 0."""

from typing import Any

import torch
from torch import Tensor, nn

from liger_patch import ops
from liger_patch.ops.internal import logprob_divergence


class LigerKLDIVLoss(nn.KLDivLoss):
    """`torch.nn.KLDivLoss` with an fp32 result. The log of a target below `eps` is that of `eps`."""

    def __init__(self, eps: float = 1e-10, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.eps = eps

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Tensor:
        op, reduction = "LigerKLDIVLoss", self.reduction
        if reduction not in ("batchmean", "mean", "sum", "none"):
            raise ValueError(f"{op}: reduction is {reduction!r}; expected 'batchmean', 'mean', 'sum' or 'none'")
        eps = None if self.log_target else self.eps
        loss = logprob_divergence(op, y_pred, y_true, eps=eps, summed=reduction != "none")
        if reduction in ("sum", "none"):
            return loss
        return loss / (y_pred.shape[0] if reduction == "batchmean" else y_pred.numel())


class LigerJSD(nn.Module):
    """The generalised Jensen-Shannon divergence of log-probabilities: a mean over tokens, in the dtype of `log_q`."""

    def __init__(self, beta: float = 0.5, ignore_index: int = -100) -> None:
        super().__init__()
        self.beta, self.ignore_index = beta, ignore_index

    def forward(self, log_q: Tensor, log_p: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        ignored = self.ignore_index
        loss = logprob_divergence("LigerJSD", log_q, log_p, shift_labels, beta=self.beta, ignore_index=ignored)
        return (loss / _tokens(log_q, shift_labels, ignored)).to(log_q.dtype)


class LigerFusedLinearJSD(nn.Module):
    """`ops.linear_divergence`. The weight's gradient is summed in fp32, whatever `accum_dtype` says."""

    def __init__(
        self,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.jsd_beta, self.ignore_index = jsd_beta, ignore_index
        self.temperature, self.accum_dtype = temperature, accum_dtype

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None,
    ) -> Tensor:
        loss = ops.linear_divergence(
            student_input,
            student_weight,
            teacher_input,
            teacher_weight,
            shift_labels,
            beta=self.jsd_beta,
            temperature=self.temperature,
            ignore_index=self.ignore_index,
            reduction="sum",
        )
        return loss / _tokens(student_input, shift_labels, self.ignore_index)


def _tokens(rows: Tensor, labels: Tensor | None, ignore_index: int) -> Tensor | int:
    """How many count, and at least 1."""
    return max(rows.shape[:-1].numel(), 1) if labels is None else (labels != ignore_index).sum().clamp(min=1)
