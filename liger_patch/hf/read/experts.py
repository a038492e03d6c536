"""A mixture of experts, with the LoRA that PEFT's `target_parameters` puts on its router and its stacked weights."""

from typing import Any

from torch import Tensor

from liger_patch.engine.blocks import Block
from liger_patch.engine.blocks.experts import Experts, Router, SharedExpert
from liger_patch.engine.blocks.parallel import Branch, Parallel
from liger_patch.engine.linear import Dense, Group, LoRA, Stacked
from liger_patch.engine.norm import Norm
from liger_patch.engine.run import Unsupported
from liger_patch.hf.compat.classes import role_of, stock_class
from liger_patch.hf.read import parameter_adapters
from liger_patch.hf.read.linear import plain_group
from liger_patch.hf.read.mlp import activation_of, mlp, unknown_activation
from liger_patch.hf.read.module import Reader, is_number, number, require_plain
from liger_patch.hf.read.norm import eps_of, norm
from liger_patch.ops.internal import ACTIVATIONS
from liger_patch.reference.mixture import Gating

_IMPLEMENTATIONS = (None, "auto", "eager", "grouped_mm", "batched_mm")  # transformers' own plain ones
_PROJECTIONS = ("gate_up_proj", "down_proj")


def has_experts(module: Any) -> bool:
    return "experts" in module._modules


def router_of(layer: Any) -> Any:
    """A layer's router, below any adapter. None if it has none."""
    owner = layer if has_experts(layer) else layer._modules.get("mlp")
    if owner is None or not has_experts(owner):
        return None
    return parameter_adapters.base_of(owner._modules.get("router") or owner._modules.get("gate"))


def experts(reader: Reader, name: str, module: Any) -> Experts:
    """From the module that holds the router and the experts."""
    children = module._modules
    gate_up, down, gating = _routed(reader, f"{name}.experts", children["experts"])
    _require_stock(name, module, parameter_adapters.base_of(children["experts"]))
    if module.training and vars(module).get("jitter_noise"):
        raise Unsupported(f"{name} adds noise to its input", "set router_jitter_noise to 0")
    shared = None
    if "shared_expert" in children:
        require_plain(f"{name}.shared_expert", children["shared_expert"])
        own = mlp(reader, f"{name}.shared_expert", children["shared_expert"])
        shared = SharedExpert(own, plain_group(reader, name, module, "shared_expert_gate"))
    key = "router" if "router" in children else "gate"
    router = _router(reader, f"{name}.{key}", children[key], parameter_adapters.base_of(children["experts"]))
    return Experts(router, gate_up, down, gating, shared)


def mlp_beside_experts(reader: Reader, layer: Any) -> Block:
    """Gemma 4's, whose parts hang on the layer itself. It takes the layer's norm before the MLP for its own."""
    children, router = layer._modules, layer._modules["router"]

    def own_norm(name: str) -> Norm:
        return norm(reader, name, children.get(name))

    gate_up, down, gating = _routed(reader, "experts", children["experts"])
    _require_stock("router", router, parameter_adapters.base_of(children["experts"]))
    require_plain("router.norm", router.norm)
    if router.norm.with_scale:
        raise Unsupported("router.norm has a weight")
    scaled = Norm(reader.tensor("router", router, "scale"), number("router.norm's epsilon", eps_of(router.norm)))
    top, scale = router.config.top_k_experts, number("router.scalar_root_size", router.scalar_root_size)
    gains = reader.tensor("router", router, "per_expert_scale")

    def same_top() -> dict[str, Tensor]:
        """The guard does not look into a config."""
        if router.config.top_k_experts != top:
            raise Unsupported("top_k_experts has changed", "patch again")
        return {}

    reader.fetchers.append(same_top)
    routing = Router(plain_group(reader, "router", router, "proj"), top, True, scaled, scale, gains)
    routed = Experts(routing, gate_up, down, gating, None, own_norm("pre_feedforward_layernorm_2"))
    require_plain("mlp", children["mlp"])
    dense = own_norm("pre_feedforward_layernorm"), mlp(reader, "mlp", children["mlp"])
    return Parallel(
        (
            Branch(*dense, own_norm("post_feedforward_layernorm_1")),
            Branch(None, routed, own_norm("post_feedforward_layernorm_2")),
        )
    )


def unusual(module: Any) -> str | None:
    """Why our kernels cannot stand in for the module that has the stacked weights, if they cannot."""
    name = getattr(getattr(module, "config", None), "_experts_implementation", None)
    if name not in _IMPLEMENTATIONS:
        return f"the model was loaded with experts_implementation={name!r}"
    if vars(module).get("_is_expert_parallel") or "_apply_gate" in vars(module):
        return "its experts are spread over several ranks, or their activation has been replaced"
    if is_clamped(module):
        return None if is_number(module.alpha) and is_number(module.limit) else "its alpha or its limit is a tensor"
    return unknown_activation(module)


def is_clamped(module: Any) -> bool:
    return hasattr(module, "limit")


def gating_of(module: Any) -> Gating:
    if is_clamped(module):
        return Gating("clamped_silu", not module.is_concatenated, float(module.alpha), float(module.limit))
    return Gating(ACTIVATIONS[activation_of(module)], not module.is_concatenated)


def _routed(reader: Reader, name: str, module: Any) -> tuple[Stacked, Stacked, Gating]:
    module, adapters = parameter_adapters.read(reader, name, module, _PROJECTIONS)
    require_plain(name, module)
    if reason := unusual(module):
        raise Unsupported(f"in {name}, {reason}")

    def stacked(key: str) -> Stacked:
        bias = reader.tensor(name, module, f"{key}_bias") if module.has_bias else None
        return Stacked(reader.tensor(name, module, key), bias, module.is_transposed, *adapters.get(key, ()))

    return stacked("gate_up_proj"), stacked("down_proj"), gating_of(module)


def _router(reader: Reader, name: str, module: Any, experts: Any) -> Router:
    module, adapters = parameter_adapters.read(reader, name, module, ("weight",))
    _require_stock(name, module, experts)
    base = Dense(reader.tensor(name, module, "weight"), reader.bias(name, module) if hasattr(module, "bias") else None)
    linear = LoRA(base, *adapters["weight"]) if adapters else base
    return Router(Group((linear,)), module.top_k, bool(vars(module).get("norm_topk_prob", True)))


def _require_stock(name: str, module: Any, experts: Any) -> None:
    """It must come from the same file as its experts, whose family has been checked on a tiny model."""
    if (cls := stock_class(type(module))).__module__ != type(experts).__module__:
        raise Unsupported(f"{name} is a {cls.__module__}.{cls.__name__}")
    require_plain(name, module, *(() if role_of(module) else (cls,)))
