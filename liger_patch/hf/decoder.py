"""The decoder: its own `forward`, and the choice among the kinds of mask that a call can be given."""

import functools
import inspect
from typing import Any

import torch

from liger_patch.hf import dense_masks, flash, kept, keyless, masks, survey, whole_batch
from liger_patch.hf.attachment import is_attached, runs_ours
from liger_patch.hf.inspection import reaches_class_forward
from liger_patch.hf.provenance import callees
from liger_patch.hf.rebinding import rebind
from liger_patch.log import warn_once


def decoder_members(
    stock: Any, drops_padding: bool | str = True, cuda_graphs: bool = True, any_shape: bool = True
) -> dict[str, Any]:
    """`any_shape` says that the decoder treats each token alone, apart from attention and its positions."""
    ways = dict.fromkeys(masks.BUILDERS, masks.build) | {"create_chunked_causal_mask": dense_masks.chunked}
    builders = {name: builder for name, builder in callees(stock.forward).items() if name in ways}
    compact = rebind(stock.forward, {name: functools.partial(ways[name], each) for name, each in builders.items()})
    parameters = list(inspect.signature(stock.forward).parameters)[1:]

    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        surveyed = kwargs.pop(survey.KEYWORD, None)
        kwargs |= keyless.keywords_for(self)
        call = dict(zip(parameters, args, strict=False)) | kwargs
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            kept.release(self, training=False)
        reason, usual = _obstacle(self, call, surveyed), len(call) == len(args) + len(kwargs)
        if any_shape and usual and not (reason or torch.compiler.is_compiling()) and whole_batch.fits(self, call):
            return whole_batch.run(self, compact, call, surveyed, drops_padding, cuda_graphs)
        if surveyed is not None and surveyed.as_if_cached:
            kwargs["use_cache"] = True  # it decides whether packed documents are kept apart
        if usual and not torch.compiler.is_compiling() and (mask := dense_masks.given(self, call)) is not None:
            return stock.forward(self, **call | kwargs | {"attention_mask": mask})
        if reason:
            warn_once(f"attention is left alone: {reason}")
        return (stock.forward if reason else compact)(self, *args, **kwargs)

    def train(self: Any, mode: bool = True) -> Any:
        kept.release(self, training=not mode, generation=mode)
        return stock.train(self, mode)

    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        kept.release(self)  # `.cpu()` is meant to leave the GPU empty
        return stock._apply(self, *args, **kwargs)

    return {
        "forward": forward,
        "train": train,
        "_apply": _apply,
        "_liger_drops_padding": drops_padding,
        "_liger_any_shape": any_shape,
        "_liger_masks_by_position": _masks_by_position(stock.forward),
    }


masks.decoder_members = decoder_members  # type: ignore[attr-defined]  # where models pickled by 0.1.0 look for it


def _masks_by_position(forward: Any) -> bool:
    """Whether the keywords that `forward` gives to its mask builders include the positions."""
    constants = inspect.unwrap(forward).__code__.co_consts
    return any(isinstance(names, tuple) and {"config", "position_ids"} <= set(names) for names in constants)


def can_spare_cache(decoder: Any, call: dict[str, Any], surveyed: survey.Survey) -> bool:
    """Whether the call would build a cache, and `whole_batch` can give the same results without it."""
    return (
        bool(getattr(decoder, "_liger_drops_padding", False))
        and whole_batch.builds_cache(decoder, call)
        # Whether a checkpointing model builds one without gradients depends on transformers' version.
        and not decoder.gradient_checkpointing
        and _obstacle(decoder, call, surveyed) is None
        and reaches_class_forward(decoder)
        and runs_ours(decoder)
        and whole_batch.fits(decoder, call | {"use_cache": False})
    )


def takes_keywords(decoder: Any) -> bool:
    """Whether keywords of ours would reach our `forward`, or at least do no harm to one that was put in front of it."""
    if not is_attached(decoder):
        return False
    others = [vars(decoder).get("forward"), vars(decoder).get("_old_forward")]
    others.append(None if runs_ours(decoder) else decoder._liger_snapshot.cls.forward)
    signatures = (inspect.signature(each, follow_wrapped=False) for each in filter(None, others))
    return all(any(each.kind is each.VAR_KEYWORD for each in found.parameters.values()) for found in signatures)


def _obstacle(decoder: Any, call: dict[str, Any], surveyed: survey.Survey | None) -> str | None:
    return flash.obstacle(decoder, call, surveyed) or masks.obstacle(decoder)
