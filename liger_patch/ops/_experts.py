"""All of a mixture of experts but its grouped products. Not public."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from liger_patch import kernels
from liger_patch.ops._dispatch import first_order_only, fusable


def mixture(x: Tensor, chosen: Tensor, weights: Tensor, count: int, experts: Callable[..., Tensor]) -> Tensor:
    """For each row of `x`, the weighted sum of its `chosen` `[tokens, top]` among `count` experts.

    `experts` takes the rows in the order of their experts, where each expert's rows end, and each row's expert.
    """
    owners, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(owners, torch.arange(count, device=x.device), right=True, out_int32=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device)).view(chosen.shape)
    sources = order // chosen.shape[1]
    if not fusable(("swiglu",), x, weights):
        return (experts(x[sources], ends, owners)[places] * weights[..., None]).sum(1).to(x.dtype)
    rows = experts(_Spread.apply(x, sources, places), ends, owners)
    return _Mixed.apply(rows.contiguous(), weights.contiguous(), places, x.dtype)


def clamped_glu(gate_up: Tensor, alpha: float, limit: float) -> Tensor:
    """GPT-OSS's activation. Gates and ups alternate along the last dimension."""
    if gate_up.dim() == 2 and gate_up.shape[1] % 2 == 0 and fusable(("swiglu",), gate_up):
        return _ClampedGlu.apply(gate_up.contiguous(), float(alpha), float(limit))
    gate, up = gate_up[..., ::2].clamp(max=limit), gate_up[..., 1::2].clamp(-limit, limit)
    return (up + 1) * (gate * torch.sigmoid(alpha * gate))


class _Spread(torch.autograd.Function):
    """Indexing's own backward pass sorts the indices again, and takes several times as long."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, drows: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("the experts")
        (places,) = ctx.saved_tensors
        dx = drows.new_empty(len(places), drows.shape[1])
        return kernels.experts.mix(dx, drows.contiguous(), places, None), None, None


class _Mixed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(rows, places, weights)
        return kernels.experts.mix(rows.new_empty(len(places), rows.shape[1], dtype=dtype), rows, places, weights)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("the experts")
        return *kernels.experts.mix_backward(dout.contiguous(), *ctx.saved_tensors), None, None


class _ClampedGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, alpha: float, limit: float) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.settings = alpha, limit
        return kernels.experts.clamped(gate_up, None, alpha, limit)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("the experts")
        return kernels.experts.clamped(ctx.saved_tensors[0], dy.contiguous(), *ctx.settings), None, None
