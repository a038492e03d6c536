"""A mixture of experts: our routing and activation around transformers' grouped products."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

from liger_patch import ops
from liger_patch.hf.compat.inspection import is_unhooked
from liger_patch.hf.compat.rebinding import with_softmax
from liger_patch.hf.plan import single_ops
from liger_patch.hf.read.mlp import activation_of
from liger_patch.ops.internal import clamped_glu, joined_glu, mixture


def router_members(stock: Any) -> dict[str, Any]:
    return {"forward": with_softmax(stock.forward, ops.softmax)}


def members(stock: Any) -> dict[str, Any]:
    def _apply_gate(self: Any, gate_up: Tensor) -> Tensor:
        if single_ops.is_clamped(self):
            return clamped_glu(gate_up, self.alpha, self.limit)
        if single_ops.of_mlp(self):
            return stock._apply_gate(self, gate_up)
        return joined_glu(gate_up, activation_of(self))

    def forward(self: Any, hidden_states: Tensor, *routing: Any, **keywords: Any) -> Tensor:
        if keywords or len(routing) != 2 or not _is_grouped(self):
            return stock.forward(self, hidden_states, *routing, **keywords)

        def experts(rows: Tensor, ends: Tensor, owners: Tensor) -> Tensor:
            def linear(x: Tensor, name: str) -> Tensor:
                bias = getattr(self, f"{name}_bias")[owners] if self.has_bias else None
                return moe._grouped_linear(x, getattr(self, name), ends, bias=bias, is_transposed=self.is_transposed)

            return linear(self._apply_gate(linear(rows, "gate_up_proj")), "down_proj")

        chosen, weights = routing  # an index past the last is transformers' mark for no expert
        weights = weights.masked_fill(chosen >= self.num_experts, 0)
        return mixture(hidden_states, chosen.clamp(max=self.num_experts - 1), weights, self.num_experts, experts)

    def forward_on_all(self: Any, hidden_states: Tensor) -> Tensor:
        """Llama 4 gives every token to every expert."""
        if single_ops.of_mlp(self):
            return stock.forward(self, hidden_states)
        gate_up = torch.bmm(hidden_states.view(len(self.gate_up_proj), -1, self.hidden_size), self.gate_up_proj)
        return torch.bmm(joined_glu(gate_up, activation_of(self)), self.down_proj).flatten(0, 1)

    if not hasattr(stock, "_apply_gate"):
        return {"forward": forward_on_all}
    return {"forward": forward, "_apply_gate": _apply_gate}


def _is_grouped(experts: Any) -> bool:
    """Expert parallelism, which hooks the module, routes some tokens to experts that are not here."""
    name = experts.config._experts_implementation
    grouped = name == "grouped_mm" or (name == "auto" and torch.is_grad_enabled())
    return grouped and is_unhooked(experts) and not getattr(experts, "_is_expert_parallel", False)
