from typing import Any

import torch
from torch import Tensor

from liger_patch import kernels, reference
from liger_patch.ops import _checks as check
from liger_patch.ops._dispatch import autocast_dtype, define, first_order_only, present, select

GATINGS = ("silu", "gelu", "gelu_tanh", "clamped_silu")
MOST_EXPERTS = 4096
MOST_CHOICES = 2**30  # their indices have 32 bits


def experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    interleaved: bool = False,
    alpha: float = 1.702,
    limit: float = 7.0,
) -> Tensor:
    """For each token of `x` `[T,H]`, the sum of its `chosen` `[T,K]` experts' gated MLPs, times their `weights`.

    `gate_up` is `[E,2I,H]` with the gates first, or `interleaved` with the ups, and `down` is `[E,H,I]`. An index
    outside `0..E-1` chooses no expert. `"clamped_silu"` is GPT-OSS's activation, and alone uses `alpha` and `limit`.
    """
    op = "experts"
    check.tensor(op, "x", x, ("tokens", "hidden"))
    check.tensor(op, "chosen", chosen, (x.shape[0], "top"), check.INTEGERS)
    check.tensor(op, "weights", weights, chosen.shape)
    check.tensor(op, "down", down, ("experts", x.shape[1], "inner"))
    check.tensor(op, "gate_up", gate_up, (down.shape[0], 2 * down.shape[2], x.shape[1]))
    for name, bias, matrix in (("gate_up_bias", gate_up_bias, gate_up), ("down_bias", down_bias, down)):
        if bias is not None:
            check.tensor(op, name, bias, matrix.shape[:2])
    check.one_of(op, "activation", activation, GATINGS)
    gating = activation, bool(interleaved), check.number(op, "alpha", alpha), check.positive(op, "limit", limit)
    dtype = autocast_dtype(x)
    parameters = {"gate_up": gate_up, "down": down, "gate_up_bias": gate_up_bias, "down_bias": down_bias}
    for name, each in parameters.items():
        if each is not None and autocast_dtype(each) != dtype:
            raise TypeError(f"{op}: {name} is {each.dtype}; expected {x.dtype}, as x is")
    x, cast = x.to(dtype), {name: each if each is None else each.to(dtype) for name, each in parameters.items()}
    traits = present(huge_count=len(down) > MOST_EXPERTS or chosen.numel() > MOST_CHOICES)
    run: Any = select(op, traits, x=x, chosen=chosen, weights=weights, **cast)
    run = run if chosen.numel() and down.numel() else reference.experts
    return run(x, chosen, weights, *cast.values(), *gating)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        out, *saved = kernels.experts.whole_forward(*arguments)
        ctx.save_for_backward(*arguments[:7], *saved)
        ctx.gating = arguments[7:]
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("experts")
        tensors, needs = ctx.saved_tensors, list(ctx.needs_input_grad[:7])
        found = kernels.experts.whole_backward(dy.contiguous(), needs, list(tensors[7:]), *tensors[:7], *ctx.gating)
        return tuple(found[sum(needs[:place])] if needed else None for place, needed in enumerate(ctx.needs_input_grad))


def _on_triton(x: Tensor, chosen: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    return _Experts.apply(x.contiguous(), chosen.contiguous(), weights.contiguous(), *rest)


define("experts", _on_triton)
