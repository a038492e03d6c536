"""The gated MLP, and its activation."""

from typing import Any

from torch import nn
from transformers import activations

from liger_patch.engine.blocks import MLP
from liger_patch.engine.run import Unsupported
from liger_patch.hf.compat import hub_kernels
from liger_patch.hf.compat.inspection import can_go_around, is_hooked
from liger_patch.hf.compat.provenance import own_forward
from liger_patch.hf.read.linear import group
from liger_patch.hf.read.module import Reader

# An activation's class -> "silu", or the `approximate` of its GELU.
_ACTIVATIONS = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "none",
    activations.GELUTanh: "tanh",
    activations.NewGELUActivation: "tanh",
}
_FORWARDS = {cls: own_forward(cls) for cls in _ACTIVATIONS}


def mlp(reader: Reader, name: str, module: Any) -> MLP:
    if reason := unknown_activation(module):
        raise Unsupported(f"in {name}, {reason}")
    first = ("gate_up_proj",) if "gate_up_proj" in module._modules else ("gate_proj", "up_proj")
    return MLP(
        name, group(reader, name, module, *first), group(reader, name, module, "down_proj"), activation_of(module)
    )


def unknown_activation(module: Any) -> str | None:
    activation = _activation(module)
    if type(activation) not in _ACTIVATIONS:
        return f"there is no kernel for its activation, {type(activation).__name__}"
    from_hub = hub_kernels.runs_on(activation) and not is_hooked(activation) and "_hf_hook" not in vars(activation)
    plain = (from_hub or can_go_around(activation)) and type(activation).forward is _FORWARDS[type(activation)]
    return None if plain else "its activation is hooked"


def activation_of(module: Any) -> str:
    return _ACTIVATIONS[type(_activation(module))]


def _activation(module: Any) -> Any:
    return module.activation_fn if "activation_fn" in module._modules else getattr(module, "act_fn", None)
