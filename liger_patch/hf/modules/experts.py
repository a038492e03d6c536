"""A mixture of experts outside the fused layer, and the router's logits from within it."""

from typing import Any

import torch
from torch import Tensor

from liger_patch import ops, registry
from liger_patch.hf.compat.inspection import has_only_framework_hooks
from liger_patch.hf.compat.rebinding import with_softmax
from liger_patch.hf.plan import single_ops
from liger_patch.hf.read import experts as read
from liger_patch.hf.read.mlp import activation_of
from liger_patch.ops.internal import autocast_dtype, joined_glu


def router_members(stock: Any) -> dict[str, Any]:
    return {"forward": with_softmax(stock.forward, ops.softmax)}


def members(stock: Any) -> dict[str, Any]:
    def forward(self: Any, hidden_states: Tensor, *routing: Any, **keywords: Any) -> Tensor:
        if keywords or len(routing) != 2 or not _takes_our_op(self, hidden_states):
            return stock.forward(self, hidden_states, *routing, **keywords)
        weights = (each.mT if self.is_transposed else each for each in (self.gate_up_proj, self.down_proj))
        options = read.gating_of(self)._asdict()
        if self.has_bias:
            options |= {"gate_up_bias": self.gate_up_proj_bias, "down_bias": self.down_proj_bias}
        return ops.experts(hidden_states, *routing, *weights, **options).to(hidden_states.dtype)

    def forward_on_all(self: Any, hidden_states: Tensor) -> Tensor:
        """Llama 4 gives every token to every expert."""
        if single_ops.of_mlp(self):
            return stock.forward(self, hidden_states)
        gate_up = torch.bmm(hidden_states.view(len(self.gate_up_proj), -1, self.hidden_size), self.gate_up_proj)
        return torch.bmm(joined_glu(gate_up, activation_of(self)), self.down_proj).flatten(0, 1)

    return {"forward": forward if hasattr(stock, "_apply_gate") else forward_on_all}


def _takes_our_op(experts: Any, x: Tensor) -> bool:
    """transformers' grouped products beat the op's plain form. Expert parallelism hooks the module."""
    if torch.compiler.is_compiling() or read.unusual(experts) or not has_only_framework_hooks(experts):
        return False
    weight, dtype = experts.down_proj, autocast_dtype(x)
    plain = type(weight) in (Tensor, torch.nn.Parameter) and autocast_dtype(weight) == dtype
    return plain and (registry.wants_references() or registry.explain("experts", x.device, dtype).name != "torch")


def record(layer: Any, logits: Tensor) -> None:
    """Hand the logits to the hooks by which transformers collects them. The fused layer allows no others."""
    router = read.router_of(layer)
    for hook in router._forward_hooks.values():
        hook(router, (), (logits,))
