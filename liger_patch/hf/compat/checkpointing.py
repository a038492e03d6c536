"""The function that transformers keeps on a layer to checkpoint it."""

import functools
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from liger_patch.hf.families import decoder_of

FUNCTION = "_gradient_checkpointing_func"


def is_plain(function: Any) -> bool:
    plain = type(function) is functools.partial and function.func is checkpoint and not function.args
    return plain and function.keywords.keys() <= {"use_reentrant", "preserve_rng_state"}


def avoid_reentry(model: Any, decoder: Any, arguments: dict[str, Any]) -> None:
    """Switch to the other kind of checkpoint, if this call passes tensors in ways that a reentrant one does not see.

    That gives a gradient to a layer's positional inputs, from what it returns. Shared keys, router logits and attention
    weights leave otherwise, and Llama 4's vision layers get their input by keyword.
    """
    if not (decoder.training and getattr(decoder, "gradient_checkpointing", False)):
        return
    config, recorded = decoder.config, ("output_router_logits", "output_attentions")
    asked = any(arguments.get(name) or getattr(config, name, False) for name in recorded)
    if asked or getattr(config, "num_kv_shared_layers", None) or model.config.model_type == "llama4":
        model._liger_switch_checkpoints()


@torch.compiler.assume_constant_result  # so that it runs when a call is traced, before the layers are
def _liger_switch_checkpoints(model: nn.Module) -> None:
    """A method of the model and of its decoder, since torch 2.11 can pass such a function no module in another way."""
    if any(_is_reentrant(vars(layer).get(FUNCTION)) for layer in decoder_of(model).layers):
        for module in model.modules():
            if _is_reentrant(vars(module).get(FUNCTION)):
                given = vars(module)[FUNCTION]
                setattr(module, FUNCTION, ours := functools.partial(given, use_reentrant=False))
                vars(module)["_liger_reentrant"] = given, ours


MEMBERS = {_liger_switch_checkpoints.__name__: _liger_switch_checkpoints}


def put_back(module: nn.Module) -> None:
    given, ours = vars(module).get("_liger_reentrant", (None, None))
    if ours is not None and vars(module).get(FUNCTION) is ours:
        vars(module)[FUNCTION] = given


def _is_reentrant(function: Any) -> bool:
    return is_plain(function) and function.keywords.get("use_reentrant") is not False
