"""Where each part sits in a model, and putting replacements there."""

import sys
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from liger_patch.hf import decoder, decoder_layer, delta, experts, head, kept, layers, loss, rotary
from liger_patch.hf.attachment import attach, detach, stock_class
from liger_patch.hf.attention import attention_members
from liger_patch.hf.families import Family
from liger_patch.hf.inspection import obstacle
from liger_patch.hf.options import RARE_PARTS, Options
from liger_patch.hf.provenance import callees

# A part -> the ends of its modules' class names, and of the attributes under which they hang.
_SITES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "rope": (("Attention",), ("self_attn",)),
    "attention": (("Attention",), ("self_attn",)),
    "softmax": (("Attention",), ("self_attn",)),
    "rms_norm": (("RMSNorm", "L2Norm", "WeightlessRMSNorm"), ("norm",)),
    "mlp": (("MLP",), ("mlp",)),
    "layer": (("DecoderLayer",), ()),
    "experts": (("Experts",), (".experts",)),
    "router": (("TopKRouter",), ()),
    "decay_gate": (("GatedDeltaNet",), ("linear_attn",)),
    "gated_norm": (("RMSNormGated",), ()),
}
_OBSTACLES = {"mlp": layers.mlp_obstacle, "experts": experts.obstacle, "gated_norm": delta.gated_norm_obstacle}
_RECIPES = {
    "mlp": layers.mlp_members,
    "experts": experts.experts_members,
    "router": experts.router_members,
    "decay_gate": delta.decay_gate_members,
    "gated_norm": delta.gated_norm_members,
}


@dataclass
class Placement:
    """The modules that take one part, and a reason for each that does not."""

    modules: list[Any] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    unfit: str | None = None  # why no model of the family takes it, which is reported but is no cause for a warning

    def add(self, module: nn.Module, refusal: str | None) -> None:
        if refusal:
            self.refusals.append(refusal)
        else:
            self.modules.append(module)


def classes(family: Family, part: str) -> tuple[Any, ...]:
    suffixes = ("ForCausalLM", "ForConditionalGeneration") if part == "loss" else _SITES[part][0]
    return tuple(filter(None, map(family.cls, suffixes)))


def of(family: Family, wanted: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(part for part in wanted if part not in RARE_PARTS or classes(family, part))


def unfit(family: Family, part: str) -> str | None:
    return {"layer": family.layer, "padding_free": family.shape}.get(part)


def place(model: Any, family: Family, part: str) -> Placement:
    if reason := unfit(family, part):
        return Placement(unfit=reason)
    placement = _search(model, family, part)
    if not placement.modules and not placement.refusals and (names := ", ".join(_displaced(model, part))):
        return Placement([], [f"transformers' {names} was replaced after the model was built"])
    return placement


def _displaced(model: nn.Module, part: str) -> list[str]:
    """The part's classes whose names now stand for others. Modules are found by those names, so these are missed."""
    own = {stock_class(type(module)) for module in model.modules()}
    suffixes = _SITES[part][0] if part in _SITES else ("Model",) * (part == "padding_free")
    own = {cls for cls in own if cls.__module__.startswith("transformers.models.") and cls.__name__.endswith(suffixes)}
    return sorted(cls.__name__ for cls in own if getattr(sys.modules[cls.__module__], cls.__name__, cls) is not cls)


def _search(model: Any, family: Family, part: str) -> Placement:
    placement = Placement()
    if part == "loss":
        if head.owner_of_head(model) is not None:
            placement.add(model, _stranger(model, classes(family, part)) or loss.obstacle(model))
        return placement
    if part == "padding_free":
        refusals = place(model, family, "attention").refusals
        return Placement([], ["it needs attention"]) if refusals else Placement(decoders(model, family))
    expected, found = classes(family, part), decoders(model, family)
    if part == "rope" and (function := rotary.KINDS[family.rope][0]) not in callees(expected[0].forward):
        return Placement([], [f"{expected[0].__name__} does not call {function}"])
    source = family.cls("DecoderLayer").__module__
    for name, module in (pair for each in found or [model] for pair in each.named_modules()):
        if isinstance(module, expected):
            placement.add(module, _stranger(module, expected) or _OBSTACLES.get(part, lambda _: None)(module))
        # A stranger in one of our places is reported, unless it is the family's own or only wraps what we know.
        elif name.endswith(_SITES[part][1]) and not any(
            isinstance(inner, expected) or type(inner).__module__ == source for inner in module.modules()
        ):
            placement.add(module, f"it is a {type(module).__name__}")
    if part == "attention":
        # One mask serves all layers, so it is all of them or none.
        reasons = [*placement.refusals, *(obstacle(each, family.cls("Model")) for each in found)]
        if refusal := next(filter(None, reasons), None):
            return Placement([], [f"in one of the modules that share the mask, {refusal}"])
    return placement


def _stranger(module: nn.Module, expected: tuple[Any, ...]) -> str | None:
    cls = stock_class(type(module))
    return obstacle(module, next((each for each in expected if issubclass(cls, each)), expected[0]))


def decoders(model: Any, family: Family) -> list[nn.Module]:
    """Vision towers stay stock, even where they share a class with the language model."""
    cls = family.cls("Model")
    return [module for module in model.modules() if isinstance(module, cls)]


def install(model: Any, family: Family, options: Options, plan: dict[str, Placement]) -> None:
    def taking(part: str) -> list[Any]:
        return plan[part].modules if part in plan else []

    for module in taking("rms_norm"):
        attach(module, (layers.norm_members, *family.norm))
    for part, members in _RECIPES.items():
        for module in taking(part):
            attach(module, (members,))
    for module in taking("layer"):
        attach(module, (decoder_layer.layer_members, options.lora))
        vars(module)["_liger_checkpointer"] = vars(module).get("_gradient_checkpointing_func")
    rope, attention, softmax = (set(taking(part)) for part in ("rope", "attention", "softmax"))
    for module in rope | attention | softmax:
        replaced = module in softmax or (options.attention_normalizer != "softmax" and module in attention)
        normalizer = options.attention_normalizer if replaced else None
        attach(module, (attention_members, module in rope, module in attention, normalizer, family.rope))
    drops_padding = bool(taking("padding_free")) and options.padding_free
    for module in decoders(model, family) if attention else ():
        attach(module, (decoder.decoder_members, drops_padding, options.cuda_graphs, family.shape is None))
    if taking("loss") or (attention and hasattr(model, "lm_head")):
        checked = _stranger(model, classes(family, "loss")) is None
        attach(model, (head.causal_lm_members, checked))
        if options.fast_generate and checked and taking("layer") and family.shape is None:
            model._liger_generates = "graphs" if options.cuda_graphs else "launches"
    if taking("loss"):
        model._liger_loss = "linear_cross_entropy" if options.fused_linear_cross_entropy else "cross_entropy"


def remove(model: nn.Module) -> None:
    for module in model.modules():
        detach(module)
        kept.release(module)
        for name in ("_liger_loss", "_liger_generates", "_liger_needs_padding", "_liger_checkpointer"):
            vars(module).pop(name, None)
