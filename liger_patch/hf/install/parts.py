"""Putting the replacements onto the modules that the plan has placed them on, and taking them off."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from liger_patch.hf.compat.checkpointing import FUNCTION, put_back
from liger_patch.hf.compat.classes import stock_class
from liger_patch.hf.families import Family
from liger_patch.hf.install.swap import attach, detach
from liger_patch.hf.modules import classifier, multimodal, trl
from liger_patch.hf.plan.placement import Placement, classes, decoders, stranger_among
from liger_patch.hf.plan.state import Record, state_of


def install(
    model: Any, family: Family, record: Record, placements: dict[str, Placement], mask_positions: tuple[str, ...]
) -> None:
    def taking(part: str) -> list[Any]:
        return placements[part].modules if part in placements else []

    options, gates, rules = record.options, set(taking("decay_gate")), set(taking("delta_rule"))
    restarts = not classes(family, "delta_rule") or (
        "delta_rule" in placements and not placements["delta_rule"].refusals
    )
    any_shape = family.needs_padding is None and restarts
    for module in gates | rules:
        attach(module, ("delta", module in gates, module in rules))
    for module in taking("rms_norm"):
        attach(module, ("rms_norm", *family.norm))
    for part in ("mlp", "experts", "router", "gated_norm"):
        for module in taking(part):
            attach(module, (part,))
    for module in taking("layer"):
        attach(module, ("layer", options.lora, tuple(map(tuple, family.steps)), options.fp8))
        vars(module)["_liger_checkpointer"] = vars(module).get(FUNCTION)
    rope, attention, softmax = (set(taking(part)) for part in ("rope", "attention", "softmax"))
    for module in rope | attention | softmax:
        replaced = module in softmax or (options.attention_normalizer != "softmax" and module in attention)
        normalizer = options.attention_normalizer if replaced else None
        attach(module, ("attention", module in rope, module in attention, normalizer, family.rope))
    # A model may have recurrent layers alone.
    mixers = attention or (rules and "attention" in placements and not placements["attention"].refusals)
    drops_padding = bool(taking("padding_free")) and options.padding_free
    for module in decoders(model, family) if mixers else ():
        settings = drops_padding, options.cuda_graphs, any_shape, mask_positions, options.shared_prefix
        attach(module, ("decoder", *settings, options.activation_memory))
        state_of(module)
    if mixers and any_shape and (outer := multimodal.find(model)) is not None:
        attach(outer, ("multimodal",))
    if taking("loss") or (mixers and hasattr(model, "lm_head")):
        checked = stranger_among(model, classes(family, "loss")) is None
        attach(model, ("head", checked))
        if "forward" in vars(model):  # the trainer came first
            vars(model)["forward"] = trl.with_labels_told(model, model.forward)
        if options.fast_generate and checked and taking("layer") and any_shape:
            model._liger_generates = "graphs" if options.cuda_graphs else "launches"
    if drops_padding and mixers and classifier.fits(stock_class(type(model))):
        attach(model, ("classifier",))
    if taking("loss"):
        model._liger_loss = "linear_cross_entropy" if options.fused_linear_cross_entropy else "cross_entropy"
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            vars(module)["_liger_patch"] = record


def remove(model: nn.Module) -> None:
    for module in model.modules():
        detach(module)
        put_back(module)
        if "_liger_state" in vars(module):
            state_of(module).release()
        for name in [name for name in vars(module) if name.startswith("_liger_")]:
            del vars(module)[name]
