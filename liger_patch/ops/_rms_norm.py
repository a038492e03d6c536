from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch import kernels, reference
from liger_patch.ops import _checks as check
from liger_patch.ops._dispatch import WIDEST_ROW, define, first_order_only, present, select
from liger_patch.reference.precision import widened


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float = 1e-6, *, offset: float = 0.0, cast_first: bool = True
) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * (offset + weight)` over the last dimension.

    With `cast_first` the normalised row returns to the dtype of `x` before the weight multiplies it, as in Llama and
    Qwen. Gemma is `offset=1, cast_first=False`.
    """
    check.rows("rms_norm", "x", x)
    if weight is not None:
        check.tensor("rms_norm", "weight", weight, x.shape[-1:])
    eps, offset = check.number("rms_norm", "eps", eps, least=0), check.number("rms_norm", "offset", offset)
    run = select("rms_norm", present(huge_row=x.shape[-1] > WIDEST_ROW), x=x, weight=weight)
    return run(x, weight, eps, offset, bool(cast_first))


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float, offset: float, cast_first: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.settings = eps, offset, cast_first
        return kernels.rms_norm.forward(x, weight, eps, offset, cast_first)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("rms_norm")
        (x, weight), train_weight = ctx.saved_tensors, ctx.needs_input_grad[1]
        dx, *dweight = kernels.rms_norm.backward(dy, x, weight, train_weight, *ctx.settings)
        return dx, dweight[0] if train_weight else None, None, None, None


def _on_torch(x: Tensor, weight: Tensor | None, *settings: Any) -> Tensor:
    if (x.is_cuda or x.is_cpu) and type(x) is Tensor and weight is not None:
        return _fused_on_torch(x, weight, *settings)
    return reference.rms_norm(x, weight, *settings)


def _fused_on_torch(x: Tensor, weight: Tensor, eps: float, offset: float, cast_first: bool) -> Tensor:
    """One call, and on a GPU one kernel, for the reference's seven. It pays for our checks if the host is the limit."""
    normed = F.rms_norm(x if cast_first else widened(x), x.shape[-1:], None, eps)
    if cast_first:
        return (weight + offset if offset else weight) * normed.to(x.dtype)
    return (normed * (widened(weight) + offset)).to(x.dtype)


define("rms_norm", lambda *args: _RmsNorm.apply(*args), fallback=_on_torch)
