from typing import Any

import torch
from torch import Tensor

from liger_patch import kernels
from liger_patch.ops import _checks as check
from liger_patch.ops._dispatch import define, first_order_only, select

ACTIVATIONS = {
    "silu": "silu",
    "tanh": "gelu_tanh",
    "none": "gelu",
}  # the kernel's names, with GELU by its `approximate`


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    _check("swiglu", gate, up)
    return select("swiglu", gate=gate, up=up)(gate, up)


def geglu(gate: Tensor, up: Tensor, *, approximate: str = "tanh") -> Tensor:
    """`gelu(gate) * up`. The default is Gemma's tanh form; `approximate="none"` gives the exact one."""
    _check("geglu", gate, up)
    check.one_of("geglu", "approximate", approximate, ("tanh", "none"))
    return select("geglu", gate=gate, up=up)(gate, up, approximate)


def _check(op: str, gate: Tensor, up: Tensor) -> None:
    check.rows(op, "gate", gate)
    check.tensor(op, "up", up, gate.shape)


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return kernels.glu.forward(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("swiglu" if ctx.activation == "silu" else "geglu")
        gate, up = ctx.saved_tensors
        return *kernels.glu.backward(dy, gate, up, ctx.activation), None


define("swiglu", lambda gate, up: _Glu.apply(gate, up, "silu"))
define("geglu", lambda gate, up, approximate: _Glu.apply(gate, up, ACTIVATIONS[approximate]))
