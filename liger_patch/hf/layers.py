"""The norm and the gated MLP."""

from typing import Any

from torch import Tensor, nn
from transformers import activations

from liger_patch import ops
from liger_patch.hf.attachment import is_bare
from liger_patch.log import warn_once

# An activation's class -> "silu", or the `approximate` of its GELU.
_ACTIVATIONS = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "none",
    activations.GELUTanh: "tanh",
    activations.NewGELUActivation: "tanh",
}


def norm_members(stock: Any, offset: float, cast_first: bool) -> dict[str, Any]:
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        eps = self.variance_epsilon if "variance_epsilon" in self.__dict__ else self.eps
        return ops.rms_norm(hidden_states, self.weight, eps, offset=offset, cast_first=cast_first)

    return {"forward": forward}


def mlp_members(stock: Any) -> dict[str, Any]:
    def forward(self: Any, x: Tensor) -> Tensor:
        if reason := mlp_obstacle(self):
            warn_once(f"mlp is left alone: {reason}")
            return stock.forward(self, x)
        gate, up, kind = self.gate_proj(x), self.up_proj(x), _ACTIVATIONS[type(self.act_fn)]
        return self.down_proj(ops.swiglu(gate, up) if kind == "silu" else ops.geglu(gate, up, approximate=kind))

    return {"forward": forward}


def mlp_obstacle(mlp: Any) -> str | None:
    if type(mlp.act_fn) not in _ACTIVATIONS:
        return f"there is no kernel for its activation, {type(mlp.act_fn).__name__}"
    return None if is_bare(mlp.act_fn) else "its activation is hooked"


def mlp_op(mlp: Any) -> str:
    return "swiglu" if _ACTIVATIONS[type(mlp.act_fn)] == "silu" else "geglu"
