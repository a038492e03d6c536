"""Liger-Kernel's cross-entropy losses. As there, a batch with no label has loss 0, where torch gives NaN."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from liger_patch import ops
from liger_patch.ops.internal import with_token_scaling
from liger_patch.transformers._arguments import one_of

_RESULTS = ("z_loss", "token_accuracy", "predicted_tokens")  # in the order in which the ops return them


@dataclass
class CrossEntropyOutput:
    """What a loss returns if any of its `return_` arguments is set. Only `loss` has a gradient."""

    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


class _CrossEntropy(nn.Module):
    def __init__(
        self,
        ignore_index: int,
        lse_square_scale: float,
        label_smoothing: float,
        reduction: str,
        softcap: float | None,
        *returns: bool,
    ) -> None:
        super().__init__()
        one_of(self, "reduction", reduction, ("mean", "sum", "none"))
        self.ignore_index, self.lse_square_scale, self.label_smoothing = ignore_index, lse_square_scale, label_smoothing
        self.reduction, self.softcap = reduction, softcap
        self.return_z_loss, self.return_token_accuracy, self.return_predicted_tokens = returns

    def _loss(self, op: Callable[..., Any], target: Tensor, dtype: torch.dtype | None = None) -> Any:
        asked = [name for name in _RESULTS if getattr(self, f"return_{name}")]
        result = op(
            target,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            softcap=self.softcap,
            z_loss=self.lse_square_scale,
            **{f"return_{name}": True for name in asked},
        )
        values = dict(zip(("loss", *asked), result if asked else (result,), strict=True))
        for name in [name for name in ("loss", "z_loss") if name in values]:
            if self.reduction == "mean":
                values[name] = values[name].where((target != self.ignore_index).any(), 0)
            values[name] = values[name].to(dtype)
        return CrossEntropyOutput(**values) if asked else values["loss"]


class LigerCrossEntropyLoss(_CrossEntropy):
    """`ops.cross_entropy`, in the logits' dtype unless `loss_dtype` is given.

    `in_place` allows a saved gradient to be overwritten. Ours saves none, and leaves the logits as they are.
    """

    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        loss_dtype: torch.dtype | None = None,
        in_place: bool = False,
    ) -> None:
        returns = return_z_loss, return_token_accuracy, return_predicted_tokens
        super().__init__(ignore_index, lse_square_scale, label_smoothing, reduction, softcap, *returns)
        one_of(self, "loss_dtype", loss_dtype, (None, torch.float32))
        self.weight, self.loss_dtype, self.in_place = weight, loss_dtype, in_place

    def forward(self, _input: Tensor, target: Tensor) -> Any:
        op = functools.partial(ops.cross_entropy, _input, class_weight=self.weight)
        return self._loss(op, target, self.loss_dtype or _input.dtype)


class LigerFusedLinearCrossEntropyLoss(_CrossEntropy):
    """`ops.linear_cross_entropy`, with the head's weight first. The loss, and the sums of gradients, are fp32."""

    def __init__(
        self,
        ce_weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        accum_dtype: torch.dtype | None = None,
        use_token_scaling: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
    ) -> None:
        returns = return_z_loss, return_token_accuracy, return_predicted_tokens
        super().__init__(ignore_index, lse_square_scale, label_smoothing, reduction, softcap, *returns)
        one_of(self, "accum_dtype", accum_dtype, (None, torch.float32))
        if use_token_scaling and (ce_weight is not None or lse_square_scale or label_smoothing or return_z_loss):
            raise ValueError(
                f"{type(self).__name__}: use_token_scaling does not go with ce_weight, label_smoothing or a z-loss; "
                "scale the losses of reduction='none' yourself, by the probabilities from ops.token_logprobs"
            )
        self.ce_weight, self.accum_dtype, self.use_token_scaling = ce_weight, accum_dtype, use_token_scaling

    def forward(self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None) -> Any:
        op = functools.partial(ops.linear_cross_entropy, _input, lin_weight, bias=bias, class_weight=self.ce_weight)
        return self._loss(functools.partial(with_token_scaling, op) if self.use_token_scaling else op, target)
