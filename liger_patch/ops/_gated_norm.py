"""The norm that ends a gated delta layer. Not public."""

from typing import Any

import torch
from torch import Tensor

from liger_patch import kernels
from liger_patch.ops._dispatch import first_order_only, fusable
from liger_patch.ops._glu import swiglu
from liger_patch.ops._rms_norm import rms_norm

WIDEST_HEAD = 8192


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`rms_norm(x, weight) * silu(gate)`, in the dtype of `x`."""
    width = x.shape[-1]
    fits = x.shape == gate.shape and weight.shape == (width,) and width <= WIDEST_HEAD
    if not (fits and fusable(("rms_norm", "swiglu"), x, gate, weight)):
        return swiglu(gate.to(torch.promote_types(gate.dtype, torch.float32)), rms_norm(x, weight, eps)).to(x.dtype)
    return _GatedNorm.apply(x.reshape(-1, width), gate.reshape(-1, width), weight, float(eps)).view(x.shape)


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        x, gate, weight, ctx.eps = x.contiguous(), gate.contiguous(), weight.contiguous(), eps
        ctx.save_for_backward(x, gate, weight)
        return kernels.gated_norm.forward(x, gate, weight, eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("the gated norm")
        x, gate, weight = ctx.saved_tensors
        dgate = torch.empty_like(gate)
        dx, dweight = kernels.gated_norm.backward_into(dgate, dy.contiguous(), x, gate, weight, ctx.eps)
        return dx, dgate, dweight, None
