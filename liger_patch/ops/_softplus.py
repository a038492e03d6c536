from typing import Any

import torch
from torch import Tensor

from liger_patch import kernels
from liger_patch.ops import _checks as check
from liger_patch.ops._dispatch import autocasts_to_fp32, define, first_order_only, select


def softplus(x: Tensor) -> Tensor:
    """`log(1 + e^x)`, and `x` itself above 20."""
    return _apply("softplus", x)


def softplus2(x: Tensor) -> Tensor:
    """`log2(1 + 2^x)`, and `x` itself above 15."""
    return _apply("softplus2", x)


def softplus_gate(a: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    """The gated-delta decay, `-exp(a_log) * softplus(a + dt_bias)`, in fp32. `a` is `[..., heads]`."""
    check.rows("softplus_gate", "a", a)
    check.tensor("softplus_gate", "a_log", a_log, a.shape[-1:])
    check.tensor("softplus_gate", "dt_bias", dt_bias, a.shape[-1:])
    return select("softplus_gate", a=a, a_log=a_log, dt_bias=dt_bias)(a, a_log, dt_bias)


def _apply(op: str, x: Tensor) -> Tensor:
    check.tensor(op, "x", x)
    if x.dim() == 0:
        return _apply(op, x[None])[0]
    x = x.float() if autocasts_to_fp32(x) else x
    return select(op, x=x)(x)


class _Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, base_two: bool) -> Tensor:
        ctx.save_for_backward(x)
        ctx.base_two = base_two
        return kernels.softplus.forward(x, base_two)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        first_order_only("softplus")
        return kernels.softplus.backward(dy, ctx.saved_tensors[0], ctx.base_two), None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
        ctx.save_for_backward(a, a_log, dt_bias)
        return kernels.softplus.gate_forward(a, a_log, dt_bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        first_order_only("softplus_gate")
        a, a_log, dt_bias = ctx.saved_tensors
        da, sums = kernels.softplus.gate_backward(dy, a, a_log, dt_bias)
        return da, sums[0].to(a_log.dtype), sums[1].to(dt_bias.dtype)


define("softplus", lambda x: _Softplus.apply(x, False))
define("softplus2", lambda x: _Softplus.apply(x, True))
define("softplus_gate", lambda *args: _Gate.apply(*args))
