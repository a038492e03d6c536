"""The gated delta layer of the hybrid families: its decay gate and its gated norm. The recurrence stays its own."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch import ops
from liger_patch.hf.compat.classes import shallow_copy
from liger_patch.hf.plan import single_ops
from liger_patch.hf.read.norm import eps_of
from liger_patch.ops.internal import gated_rms_norm


def gated_norm_members(stock: Any) -> dict[str, Any]:
    def forward(self: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
        if single_ops.of_gated_norm(self):
            return stock.forward(self, hidden_states, gate)
        return gated_rms_norm(hidden_states, gate, self.weight, eps_of(self))

    return {"forward": forward}


def decay_gate_members(stock: Any) -> dict[str, Any]:
    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or "parametrizations" in self._modules:
            return stock.forward(self, *args, **kwargs)
        copy = shallow_copy(self, A_log=_Formula(self.A_log), dt_bias=_Formula(self.dt_bias))
        return stock.forward(copy, *args, **kwargs)

    return {"forward": forward}


class _Formula:
    """Stands for a parameter in the layer's own `-A_log.float().exp() * softplus(a + dt_bias)`, and notes the steps.

    The product then runs as one op. Any other formula raises, so the check against stock leaves the gate alone.
    """

    def __init__(self, parameter: Tensor, steps: tuple[str, ...] = (), addend: Any = None) -> None:
        self.parameter, self.steps, self.addend = parameter, steps, addend

    def float(self) -> "_Formula":
        return self

    def exp(self) -> "_Formula":
        return _Formula(self.parameter, (*self.steps, "exp"))

    def __neg__(self) -> "_Formula":
        return _Formula(self.parameter, (*self.steps, "neg"))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.add, Tensor.__add__) and not kwargs and isinstance(args[0], Tensor):
            return cls(args[1].parameter, (*args[1].steps, "add"), args[0])
        if function is F.softplus and len(args) == 1 and not kwargs:
            return cls(args[0].parameter, (*args[0].steps, "softplus"), args[0].addend)
        return NotImplemented

    def __mul__(self, other: Any) -> Tensor:
        if (self.steps, getattr(other, "steps", None)) != (("exp", "neg"), ("add", "softplus")):
            return NotImplemented
        return ops.softplus_gate(other.addend, self.parameter, other.parameter)
