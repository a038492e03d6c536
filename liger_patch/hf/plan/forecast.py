"""The plan of an ordinary call with labels that has not been made, for `strict` at patching and for `report`."""

from typing import Any

from liger_patch.hf.compat import sharding, trl
from liger_patch.hf.compat.classes import role_of
from liger_patch.hf.families import decoder_of
from liger_patch.hf.plan import attention, direction, layer, loss, padding
from liger_patch.hf.plan.decisions import Fallback, Plan
from liger_patch.hf.plan.state import state_of
from liger_patch.hf.read import adapters
from liger_patch.hf.read.attention import dropout_of, mixer_of


def of_modules(model: Any, training: bool = False) -> Plan:
    """What follows from the modules as they stand, whatever the dtypes and the call."""
    plan, decoder = Plan(silent=True), decoder_of(model)
    if "_liger_loss" in vars(model):
        plan.decide("loss", loss.of_model(model))
        # A model that is still loading has no weights to judge the head by.
        if model._liger_loss == "linear_cross_entropy" and model.device.type != "meta":
            plan.decide("head", loss.of_head(model))
    if role_of(decoder) != "decoder":
        return plan
    state = state_of(decoder)
    structure = state.structure(decoder)
    shared = attention.of_implementation(decoder.config) or structure.attention
    if model.config.model_type != "paligemma":  # which brings a mask of its own to each call
        shared = shared or direction.of_model(decoder, structure)
    for module in structure.guard.modules:
        if role_of(module) == "attention":
            plan.decide("attention", shared or (attention.DROPOUT if training and dropout_of(module) else None), module)
    for module, reading in structure.layers.items():
        own = reading if isinstance(reading, Fallback) else None
        if plan.decide("layer", shared or own or plan.decisions.get("attention", {}).get(id(mixer_of(module))), module):
            plan.adapters[id(module)] = adapters.count(reading.sources)  # type: ignore[union-attr]
    if decoder._liger_drops_padding:
        plan.decide("padding_free", shared or padding.of_model(decoder, structure, state.needs_padding, training))
    return plan


def of_training(model: Any) -> Plan:
    """A training call, with the dtypes and the autocast that hold now."""
    plan, decoder = of_modules(model, training=True), decoder_of(model)
    if "loss" in plan.decisions and trl.has_head(model):
        plan.decide("loss", loss.NOT_ASKED)
    layers = state_of(decoder).structure(decoder).layers if "layer" in plan.decisions else {}
    for module, reading in layers.items():
        # FSDP's weights are whole, and in their dtype, only during a call.
        if id(module) in plan.adapters and not sharding.is_managed(module):
            like = decoder.norm.weight.new_empty(0, 0, decoder.config.hidden_size)
            found = layer.without_a_call(reading, module, like.to(next(module.parameters()).device), True)
            if isinstance(found, Fallback):
                plan.decide("layer", found, module)
                del plan.adapters[id(module)]
    return plan
