"""Which modules of a model can take each part."""

import sys
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from liger_patch.hf.compat.classes import stock_class
from liger_patch.hf.compat.inspection import stranger
from liger_patch.hf.compat.provenance import callees
from liger_patch.hf.families import Family
from liger_patch.hf.options import RARE_PARTS, Options
from liger_patch.hf.plan import loss, single_ops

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
    "delta_rule": (("GatedDeltaNet",), ("linear_attn",)),
    "decay_gate": (("GatedDeltaNet",), ("linear_attn",)),
    "gated_norm": (("RMSNormGated",), ()),
}


@dataclass
class Placement:
    """The modules that take one part, and a reason for each that does not."""

    modules: list[Any] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    lacking: str | None = None  # why no model of the family takes it, which is reported but is no cause for a warning

    def add(self, module: nn.Module, refusal: str | None) -> None:
        if refusal:
            self.refusals.append(refusal)
        else:
            self.modules.append(module)


def classes(family: Family, part: str) -> tuple[Any, ...]:
    suffixes = ("ForCausalLM", "ForConditionalGeneration") if part == "loss" else _SITES[part][0]
    return tuple(filter(None, map(family.cls, suffixes)))


def parts_of(family: Family, wanted: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(part for part in wanted if part not in RARE_PARTS or classes(family, part))


def of_family(family: Family, part: str) -> str | None:
    """Why no model of the family takes the part, if none does."""
    reason = {"layer": family.steps, "padding_free": family.needs_padding}.get(part)
    return reason if isinstance(reason, str) else None


def place(model: Any, family: Family, part: str) -> Placement:
    if reason := of_family(family, part):
        return Placement(lacking=reason)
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
        if loss.owner_of_head(model) is not None:
            fallback = loss.of_model(model)
            placement.add(model, stranger_among(model, classes(family, part)) or (fallback and fallback.why))
        return placement
    if part == "padding_free":
        lacking = [
            each for each in parts_of(family, ("attention", "delta_rule")) if place(model, family, each).refusals
        ]
        return Placement([], [f"it needs {lacking[0]}"]) if lacking else Placement(decoders(model, family))
    expected, found = classes(family, part), decoders(model, family)
    if part == "rope" and (function := family.rotary_function) not in callees(expected[0].forward):
        return Placement([], [f"{expected[0].__name__} does not call {function}"])
    source = family.cls("DecoderLayer").__module__
    for name, module in (pair for each in found or [model] for pair in each.named_modules()):
        if isinstance(module, expected):
            placement.add(module, stranger_among(module, expected) or single_ops.of_module(part, module))
        # A stranger in one of our places is reported, unless it is the family's own or only wraps what we know.
        elif name.endswith(_SITES[part][1]) and not any(
            isinstance(inner, expected) or type(inner).__module__ == source for inner in module.modules()
        ):
            placement.add(module, f"it is a {type(module).__name__}")
    if part == "attention":
        # One mask serves all layers, so it is all of them or none.
        reasons = [*placement.refusals, *(stranger(each, family.cls("Model")) for each in found)]
        if refusal := next(filter(None, reasons), None):
            return Placement([], [f"in one of the modules that share the mask, {refusal}"])
    return placement


def stranger_among(module: nn.Module, expected: tuple[Any, ...]) -> str | None:
    cls = stock_class(type(module))
    return stranger(module, next((each for each in expected if issubclass(cls, each)), expected[0]))


def decoders(model: Any, family: Family) -> list[nn.Module]:
    """These parts are for the language model alone, even where a vision tower shares a class with it."""
    cls = family.cls("Model")
    return [module for module in model.modules() if isinstance(module, cls)]


def place_all(model: Any, family: Family, options: Options, failed: dict[str, str]) -> dict[str, Placement]:
    """`failed` has the parts that did not pass the check, each with its reason."""
    if options.attention_normalizer != "softmax" and "softmax" in failed:
        failed = failed | {"attention": failed["softmax"]}
    return {
        part: Placement([], [failed[part]]) if part in failed else place(model, family, part)
        for part in parts_of(family, options.parts)
    }
