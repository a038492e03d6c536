"""The norm and the gated MLP."""

from typing import Any

from torch import Tensor, nn
from transformers import activations

from liger_patch import ops
from liger_patch.hf import hub_kernels
from liger_patch.hf.inspection import is_bare, is_hooked
from liger_patch.hf.provenance import own_forward
from liger_patch.log import warn_once
from liger_patch.ops._glu import glu, joined_glu
from liger_patch.reference.layer import Norm

# An activation's class -> "silu", or the `approximate` of its GELU.
_ACTIVATIONS = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "none",
    activations.GELUTanh: "tanh",
    activations.NewGELUActivation: "tanh",
}
_FORWARDS = {cls: own_forward(cls) for cls in _ACTIVATIONS}


def norm_members(stock: Any, offset: float, cast_first: bool) -> dict[str, Any]:
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        if not is_number(eps := eps_of(self)):
            return stock.forward(self, hidden_states)
        return ops.rms_norm(hidden_states, getattr(self, "weight", None), eps, offset=offset, cast_first=cast_first)

    return {"forward": forward, "_liger_kind": (offset, cast_first)}


def norm_settings(norm: Any) -> Norm:
    return Norm(float(eps_of(norm)), *norm._liger_kind)


def eps_of(norm: Any) -> float:
    if "variance_epsilon" in norm.__dict__ or "variance_epsilon" in norm._parameters:
        return norm.variance_epsilon
    return norm.eps


def is_number(setting: Any) -> bool:
    """A tensor in its place may be trained, or change under a graph."""
    return not isinstance(setting, Tensor)


def mlp_members(stock: Any) -> dict[str, Any]:
    def forward(self: Any, x: Tensor) -> Tensor:
        if reason := mlp_obstacle(self):
            warn_once(f"mlp is left alone: {reason}")
            return stock.forward(self, x)
        if "gate_up_proj" in self._modules:
            return self.down_proj(joined_glu(self.gate_up_proj(x), activation_of(self)))
        gate = self.gate_proj(x)
        gate = self._gaussian_topk(gate) if self.__dict__.get("activation_sparsity") else gate  # Gemma 3n's
        return self.down_proj(glu(gate, self.up_proj(x), activation_of(self)))

    return {"forward": forward}


def mlp_obstacle(mlp: Any) -> str | None:
    activation = _activation(mlp)
    if type(activation) not in _ACTIVATIONS:
        return f"there is no kernel for its activation, {type(activation).__name__}"
    from_hub = hub_kernels.runs_on(activation) and not is_hooked(activation) and "_hf_hook" not in vars(activation)
    plain = (from_hub or is_bare(activation)) and type(activation).forward is _FORWARDS[type(activation)]
    return None if plain else "its activation is hooked"


def activation_of(mlp: Any) -> str:
    return _ACTIVATIONS[type(_activation(mlp))]


def _activation(mlp: Any) -> Any:
    return mlp.activation_fn if "activation_fn" in mlp._modules else getattr(mlp, "act_fn", None)
