"""Where each part sits in a model, and putting replacements there."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from liger_patch.hf import decoder, decoder_layer, head, kept, layers
from liger_patch.hf.attachment import attach, detach, obstacle
from liger_patch.hf.attention import attention_members
from liger_patch.hf.families import Family
from liger_patch.hf.options import Options

# A part -> the end of its modules' class name, and of the attribute under which they hang.
_SITES: dict[str, tuple[str, Any]] = {
    "rope": ("Attention", "self_attn"),
    "attention": ("Attention", "self_attn"),
    "softmax": ("Attention", "self_attn"),
    "rms_norm": ("RMSNorm", "norm"),
    "mlp": ("MLP", "mlp"),
    "layer": ("DecoderLayer", ()),
}


@dataclass
class Placement:
    """The modules that take one part, and a reason for each that does not."""

    modules: list[Any] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)

    def add(self, module: nn.Module, refusal: str | None) -> None:
        if refusal:
            self.refusals.append(refusal)
        else:
            self.modules.append(module)


def place(model: Any, family: Family, part: str) -> Placement:
    placement = Placement()
    if part == "loss":
        if hasattr(model, "lm_head"):
            placement.add(model, obstacle(model, family.cls("ForCausalLM")) or head.loss_obstacle(model))
        return placement
    if part == "padding_free":
        refusals = place(model, family, "attention").refusals
        return Placement([], ["it needs attention"]) if refusals else Placement(decoders(model, family))
    expected, attribute = family.cls(_SITES[part][0]), _SITES[part][1]
    for name, module in model.named_modules():
        # A stranger in one of our places is reported, unless it only wraps a module that we know.
        if isinstance(module, expected):
            refusal = obstacle(module, expected) or (layers.mlp_obstacle(module) if part == "mlp" else None)
            placement.add(module, refusal)
        elif name.endswith(attribute) and not any(isinstance(inner, expected) for inner in module.modules()):
            placement.add(module, f"it is a {type(module).__name__}")
    if part == "attention":
        # One mask serves all layers, so it is all of them or none.
        refusals = placement.refusals + [obstacle(each, family.cls(family.decoder)) for each in decoders(model, family)]
        if refusal := next(filter(None, refusals), None):
            return Placement([], [f"in one of the modules that share the mask, {refusal}"])
    return placement


def decoders(model: Any, family: Family) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, family.cls(family.decoder))]


def install(model: Any, family: Family, options: Options, plan: dict[str, Placement]) -> None:
    def taking(part: str) -> list[Any]:
        return plan[part].modules if part in plan else []

    for module in taking("rms_norm"):
        attach(module, (layers.norm_members, *family.norm))
    for module in taking("mlp"):
        attach(module, (layers.mlp_members,))
    for module in taking("layer"):
        attach(module, (decoder_layer.layer_members, options.lora))
        vars(module)["_liger_checkpointer"] = vars(module).get("_gradient_checkpointing_func")
    rope, attention, softmax = (set(taking(part)) for part in ("rope", "attention", "softmax"))
    for module in rope | attention | softmax:
        normalizer = options.attention_normalizer
        replaced = module in softmax or (normalizer != "softmax" and module in attention)
        attach(module, (attention_members, module in rope, module in attention, normalizer if replaced else None))
    drops_padding = bool(taking("padding_free")) and options.padding_free
    for module in decoders(model, family) if attention else ():
        attach(module, (decoder.decoder_members, drops_padding, options.cuda_graphs))
    if taking("loss") or (attention and hasattr(model, "lm_head")):
        attach(model, (head.causal_lm_members,))
        if options.fast_generate and taking("layer"):
            model._liger_generates = "graphs" if options.cuda_graphs else "launches"
    if taking("loss"):
        model._liger_loss = "linear_cross_entropy" if options.fused_linear_cross_entropy else "cross_entropy"


def remove(model: nn.Module) -> None:
    for module in model.modules():
        detach(module)
        kept.release(module)
        for name in ("_liger_loss", "_liger_generates", "_liger_needs_padding", "_liger_checkpointer"):
            vars(module).pop(name, None)
