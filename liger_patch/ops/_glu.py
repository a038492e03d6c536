from typing import Any

import torch
from torch import Tensor

from liger_patch import kernels
from liger_patch.ops import _checks as check
from liger_patch.ops._dispatch import define, first_order_only, fusable, select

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


def glu(gate: Tensor, up: Tensor, kind: str) -> Tensor:
    """Either of the two, by a key of `ACTIVATIONS`. Not public."""
    return swiglu(gate, up) if kind == "silu" else geglu(gate, up, approximate=kind)


def joined_glu(gate_up: Tensor, kind: str) -> Tensor:
    """`glu` of the two halves of the last dimension, whose gradients then need no joining. Not public."""
    if gate_up.shape[-1] % 2 or not fusable(("swiglu", "geglu"), gate_up):
        gate, up = gate_up.chunk(2, -1)
        return glu(gate, up, kind)
    rows = gate_up.flatten(0, -2).contiguous()
    return _JoinedGlu.apply(rows, ACTIVATIONS[kind]).view(*gate_up.shape[:-1], -1)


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


class _JoinedGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.activation = activation
        return kernels.glu.forward_joined(gate_up, activation)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        first_order_only("swiglu" if ctx.activation == "silu" else "geglu")
        (gate_up,) = ctx.saved_tensors
        dgate_up = torch.empty_like(gate_up)
        kernels.glu.backward_joined(dgate_up, dy.contiguous(), gate_up, ctx.activation, False)
        return dgate_up, None


define("swiglu", lambda gate, up: _Glu.apply(gate, up, "silu"))
define("geglu", lambda gate, up, approximate: _Glu.apply(gate, up, ACTIVATIONS[approximate]))
