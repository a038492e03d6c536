"""Whether the loss is ours, whether it is fused with the head, and whether the labels can reach the decoder."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss import loss_utils

from liger_patch.engine.run import Unsupported
from liger_patch.hf.compat import replaced, sharding
from liger_patch.hf.compat.classes import is_attached, runs_ours, shallow_copy
from liger_patch.hf.compat.inspection import has_only_framework_hooks, is_unhooked
from liger_patch.hf.compat.provenance import is_foreign
from liger_patch.hf.plan.decisions import TRACED, Fallback, expected, logged
from liger_patch.hf.read import head as read
from liger_patch.ops.internal import autocast_dtype

NOT_ASKED = expected("the call had no labels, or went around the model's forward, as TRL's trainers do")
LOGITS_ASKED = expected("the call has skip_logits=False")
LOGITS_FORMED = logged("the model reads or changes its logits in a way that the fused loss lacks")
_REMEDY = "fused_linear_cross_entropy=False with cross_entropy=True accepts the full logits"


def of_model(model: Any) -> Fallback | None:
    if torch.jit.is_tracing():
        return TRACED
    if model.loss_function is not loss_utils.ForCausalLMLoss:
        return Fallback("the model has a loss_function of its own")
    # Our loss is bound to a copy of the model, on which such code would lose its state and find no real head.
    owner = next(cls for cls in type(model).__mro__ if "forward" in vars(cls) and not hasattr(cls, "_liger_recipe"))
    if owner.__module__.startswith("transformers.") and is_foreign(vars(owner)["forward"]):
        return Fallback(f"the forward of {owner.__name__} has been replaced")
    if is_attached(model) and model._liger_code.cls.forward is not model._liger_code.forward:
        return Fallback(f"the forward of {owner.__name__} has been replaced since patching")
    return Fallback(reason) if (reason := replaced.in_loss()) else None


def of_head(model: Any) -> Fallback | None:
    """The weights of a head under FSDP are whole only during its call, so `of_gathered_head` has the last word."""
    owner = owner_of_head(model)
    if owner is not model and not is_unhooked(owner):
        return Fallback("language_model is hooked", _REMEDY)
    if sharding.is_plain_unit(owner.lm_head):
        return None
    return of_linear(owner.lm_head, whole=not sharding.is_managed(owner.lm_head))


def of_gathered_head(head: Any, x: Tensor) -> Fallback | None:
    if (dtype := sharding.output_dtype(head)) not in (None, autocast_dtype(x)):
        return Fallback(f"FSDP's policy casts the logits to {dtype}", _REMEDY)
    return of_linear(shallow_copy(head, nn.Linear, _forward_hooks={}, _forward_pre_hooks={}))


def of_linear(head: Any, whole: bool = True) -> Fallback | None:
    """Why the head's weight cannot be used in place of calling it."""
    try:
        found = read.head(head)
    except Unsupported as error:
        return Fallback(error.why, _REMEDY)
    if whole and not read.is_whole(found):
        return Fallback("the weight of lm_head is sharded, quantised or not loaded", _REMEDY)
    return None if whole or type(head) is nn.Linear else Fallback("lm_head is both adapted and sharded", _REMEDY)


def owner_of_head(model: Any) -> Any:
    """The model itself or, in Llama 4, its language model. None if neither has an `lm_head`."""
    return next((x for x in (model, model._modules.get("language_model")) if hasattr(x, "lm_head")), None)


def is_direct(path: list[Any]) -> bool:
    """Whether the model's `forward` and loss are transformers' own, and lead straight to its decoder."""
    return path[0]._liger_checked and is_unobstructed(path) and of_model(path[0]) is None


def is_unobstructed(path: list[Any]) -> bool:
    """Whether no code of the user's lies between a model and its decoder.

    Such code may edit the mask, read any position, or refuse a keyword of ours.
    """
    _, *between, decoder = path if len(path) > 1 else path * 2
    return (
        runs_ours(decoder)
        and all(map(has_only_framework_hooks, (*between, decoder)))
        and all(runs_ours(each) or _is_transformers_own(type(each).forward) for each in between)
    )


def _is_transformers_own(forward: Any) -> bool:
    return forward.__module__.startswith("transformers.") and not is_foreign(forward)
