from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch import kernels, reference
from liger_patch.ops import _checks as check
from liger_patch.ops._dispatch import WIDEST_ROW, autocasts_to_fp32, define, first_order_only, present, select


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` over the last dimension.

    The result has the dtype of `x`. Under a GPU's autocast it is fp32, as torch's is.
    """
    check.rows("layer_norm", "x", x)
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None:
            check.tensor("layer_norm", name, vector, x.shape[-1:])
    eps = check.number("layer_norm", "eps", eps, least=0)
    run = select("layer_norm", present(huge_row=x.shape[-1] > WIDEST_ROW), x=x, weight=weight, bias=bias)
    return run(x, weight, bias, eps, torch.float32 if autocasts_to_fp32(x) else x.dtype)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps, ctx.bias_dtype = eps, None if bias is None else bias.dtype
        return kernels.layer_norm.forward(x, weight, bias, eps, dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("layer_norm")
        (x, weight), (train_weight, train_bias) = ctx.saved_tensors, ctx.needs_input_grad[1:3]
        dtypes = weight.dtype if train_weight else None, ctx.bias_dtype if train_bias else None
        dx, *sums = kernels.layer_norm.backward(dy, x, weight, ctx.eps, *dtypes)
        return dx, sums[0] if train_weight else None, sums[-1] if train_bias else None, None, None


def _on_torch(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    """torch's fused kernel, for the operands of one dtype that it takes."""
    if all(each is None or each.dtype == x.dtype for each in (weight, bias)):
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps).to(dtype)
    return reference.layer_norm(x, weight, bias, eps, dtype)


define("layer_norm", lambda *args: _LayerNorm.apply(*args), fallback=_on_torch)
