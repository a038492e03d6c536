"""The causal language model: its own `forward`, with a lazy head, our loss, and what its decoder needs to know."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from liger_patch.hf import decoder, generation, keyless, loss, masks, padding_free, sharding, survey
from liger_patch.hf.attachment import is_attached, twin_of
from liger_patch.hf.families import decoder_of
from liger_patch.hf.inspection import has_only_plumbing, is_bare, linear_obstacle
from liger_patch.hf.lazy_logits import defer
from liger_patch.log import warn_once


def causal_lm_members(stock: Any, checked: bool = False) -> dict[str, Any]:
    """`checked` says that `forward` is the family's own, and so hands unknown keywords down."""
    parameters = list(inspect.signature(stock.forward).parameters)[1:]
    original, knows_keywords = stock.forward, checked or stock.forward.__module__.startswith("transformers.")

    # What to fuse is read from the model at each call: accelerate's autocast wrapper keeps this function for good.
    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Under torch.compile the compiler fuses the stock loss itself, and cannot trace lazy logits.
        if torch.compiler.is_compiling():
            return stock.forward(self, *args, **kwargs)
        given = dict(zip(parameters, args, strict=False)) | kwargs
        if given.get("labels") is None:
            return stock.forward(self, *args, **kwargs)
        if replaced := stock.forward is not original:  # `loss.obstacle` sees this on transformers' classes alone
            warn_once(f"loss is left alone: the forward of {stock.__name__} was replaced after patching")
        loss_op = None if replaced else self.__dict__.get("_liger_loss")
        model = _with_our_loss(self, loss_op) if loss_op else self
        direct, hooked = knows_keywords and not replaced and decoder.takes_keywords(decoder_of(self)), _is_hooked(self)
        if direct:
            args, kwargs = ((), given) if len(given) == len(args) + len(kwargs) else (args, kwargs)
            kwargs = kwargs | _for_the_decoder(self, given, hooked)
        # A user's code may take labels of another kind, such as one class a row.
        by_token = survey.is_matrix(given["labels"]) and masks.may_wait_for(given["labels"])
        unforeseeable = (hooked or not direct) and by_token and _is_eager(self)
        with keyless.everywhere_in(decoder_of(self) if unforeseeable else None):
            return stock.forward(model, *args, **kwargs)

    def create_masks_for_generate(self: Any, **arguments: Any) -> Any:
        builder = getattr(stock, "create_masks_for_generate", masking_utils.create_masks_for_generate)
        ready = getattr(self.base_model, "_liger_any_shape", False) and masks.obstacle(self.base_model) is None
        return masks.build(builder, **arguments) if ready else builder(**arguments)

    # accelerate undoes its wrapper by following `__wrapped__`, and must stop here.
    del forward.__wrapped__
    vars(forward).update(__signature__=inspect.signature(stock.forward), _liger_reads_options=True)
    return {"forward": forward, "create_masks_for_generate": create_masks_for_generate} | generation.members(stock)


def head_obstacle(model: Any) -> str | None:
    if (owner := owner_of_head(model)) is not model and not is_bare(owner):
        return "language_model is hooked"
    return None if sharding.is_plain_unit(owner.lm_head) else linear_obstacle("lm_head", owner.lm_head)


def owner_of_head(model: Any) -> Any:
    """The model itself or, in Llama 4, its language model. None if neither has an `lm_head`."""
    return next((x for x in (model, model._modules.get("language_model")) if hasattr(x, "lm_head")), None)


def _with_our_loss(model: Any, loss_op: str) -> Any:
    """A twin of `model` with our head and loss."""
    if reason := loss.obstacle(model):
        warn_once(f"loss is left alone: {reason}")
        return model
    changes: dict[str, Any] = {}
    if loss_op == "linear_cross_entropy":
        if reason := head_obstacle(model):
            warn_once(f"the loss is not fused with the head: {reason}")
        else:
            owner = owner_of_head(model)
            lazily = sharding.defer_gathered if sharding.is_managed(owner.lm_head) else defer
            changes = {"lm_head": functools.partial(lazily, owner.lm_head)}
            changes = changes if owner is model else {"language_model": twin_of(owner, **changes)}
    return twin_of(model, _loss_function=loss.causal_lm_loss, **changes)


def _for_the_decoder(model: Any, call: dict[str, Any], hooked: bool) -> dict[str, Any]:
    """Further keywords for a call with labels."""
    labels, ignore_index = call["labels"], call.get("ignore_index", -100)
    if not (isinstance(labels, Tensor) and masks.may_wait_for(labels)):
        return {}
    targets = loss.targets_of(labels, call.get("shift_labels"), ignore_index)
    # A hook may edit these in place, so the decoder then has to fetch them itself.
    mask, positions = (None, None) if hooked else (call.get("attention_mask"), call.get("position_ids"))
    surveyed = survey.Survey(mask, positions, targets, ignore_index)
    if hooked or mask is not None:
        surveyed.needs_padding = "the decoder is hooked" if hooked else _reader_of_padding(model, call)
    # Another loss may take no such keyword, and may read other positions.
    keywords: dict[str, Any] = {} if loss.obstacle(model) else {survey.KEYWORD: surveyed}
    unasked = call.get("use_cache") is None and masks.cache_of(call) is None
    if keywords and model.training and unasked and decoder.can_spare_cache(decoder_of(model), call, surveyed):
        keywords["use_cache"], surveyed.as_if_cached = False, True
    if _is_eager(model) and (found := keyless.find(decoder_of(model).config, surveyed)):
        keywords[keyless.KEYWORD] = found
    return keywords


def _is_hooked(model: Any) -> bool:
    """Whether a user's code runs between the model and its decoder's layers."""
    inner = {decoder_of(model), model._modules.get("model"), model._modules.get("language_model")} - {None}
    return not all(map(has_only_plumbing, inner))


def _is_eager(model: Any) -> bool:
    return is_attached(layers := decoder_of(model)) and layers.config._attn_implementation == "eager"


def _reader_of_padding(model: Any, call: dict[str, Any]) -> str | None:
    """What may look at the decoder's output where there is no label, before the loss is taken."""
    if isinstance(call.get("logits_to_keep"), Tensor):
        return "logits_to_keep is a tensor"
    layers, head = decoder_of(model), model._modules.get("lm_head")
    return padding_free.looks_across(layers, [("lm_head", getattr(head, "_orig_mod", head))])  # compiled or not
