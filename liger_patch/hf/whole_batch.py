"""A decoder call on whole sequences, without a cache: its padding can be dropped, and its layers run as graphs."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from liger_patch import registry
from liger_patch.hf import decoder_layer, kept, masks, padding_free, survey
from liger_patch.hf.layout import Layout
from liger_patch.hf.stack import STACK, Stack
from liger_patch.hf.survey import Survey
from liger_patch.log import warn_once
from liger_patch.ops import _capture
from liger_patch.ops import _layer_graphs as graphs
from liger_patch.ops._dispatch import autocast_dtype


def fits(decoder: Any, call: dict[str, Any]) -> bool:
    """Whether the call is causal, has no cache, and brings its tokens, mask and positions in the usual shapes."""
    tokens, ids, embeddings = survey.tokens_of(call), call.get("input_ids"), call.get("inputs_embeds")
    return (
        not builds_cache(decoder, call)
        and masks.cache_of(call) is None
        and call.get("is_causal") is not False
        and getattr(decoder.config, "is_causal", True)
        and (ids is None or embeddings is None)
        and isinstance(tokens, Tensor)
        and tokens.dim() == (2 if embeddings is None else 3)
        and tokens.numel() > 0
        and masks.may_wait_for(tokens)
        and survey.has_usual_shapes(call, *tokens.shape[:2])
    )


def builds_cache(decoder: Any, call: dict[str, Any]) -> bool:
    asked = getattr(decoder.config, "use_cache", False) if call.get("use_cache") is None else call["use_cache"]
    if not (asked and decoder.gradient_checkpointing and decoder.training):
        return bool(asked)
    return not (_may_get_gradients(decoder) if call.get("use_cache") is None else torch.is_grad_enabled())


def run(
    decoder: Any,
    forward: Any,
    call: dict[str, Any],
    surveyed: Survey | None,
    drops_padding: bool | str,
    cuda_graphs: bool,
) -> Any:
    mask, positions = call.get("attention_mask"), call.get("position_ids")
    inputs = surveyed if surveyed is not None and surveyed.covers(mask, positions) else Survey(mask, positions)
    # All that needs no values comes first, while the device may still be busy with the step before.
    if call.get("inputs_embeds") is None:  # in the caller's shape, on which a hook such as NEFTune's depends
        call |= {"inputs_embeds": decoder.embed_tokens(call["input_ids"]), "input_ids": None}
    x = call["inputs_embeds"]
    scores = _asks_for(decoder, call, "output_attentions")
    targets = None if surveyed is None else surveyed.given["targets"]
    may_drop = mask is not None and drops_padding and not scores and (targets is None or targets.shape == x.shape[:2])
    may_drop = may_drop and (drops_padding == "always" or (targets is not None and _is_watchable(decoder, call)))
    reason = (surveyed and surveyed.needs_padding) or padding_free.obstacle(decoder) if may_drop else None

    layout = _layout(decoder, x, inputs, surveyed is not None and surveyed.as_if_cached)
    if may_drop and layout.real is not None:
        if reason is None:
            labelled = None if surveyed is None else surveyed.labelled()
            padding_free.apply(decoder, layout, labelled, inputs.values("positions"), autocast_dtype(x))
        else:
            warn_once(f"padding is kept, as {reason}")
    if layout.kept is None and layout.has_holes():
        return forward(decoder, **call)
    call |= {"attention_mask": layout, "use_cache": False, "output_attentions": scores}  # a config is slow to ask
    if layout.kept is not None:
        positions = torch.arange(x.shape[1], device=x.device)[None] if positions is None else positions
        call |= {"inputs_embeds": layout.flattened(x), "position_ids": layout.flattened(positions)}
    if stack := _stack(decoder, call, cuda_graphs):
        call[STACK] = stack
    if layout.kept is None:
        return forward(decoder, **call)
    as_dict = call.pop("return_dict", getattr(decoder.config, "return_dict", True))
    output = _restored(decoder, layout, forward(decoder, **call, return_dict=True))
    return output.to_tuple() if as_dict is False else output


def _is_watchable(decoder: Any, call: dict[str, Any]) -> bool:
    """Whether a backward pass will show if anything used the dropped positions. A teacher model gets none."""
    if not _may_get_gradients(decoder) or _asks_for(decoder, call, "output_hidden_states"):
        return False
    return call["inputs_embeds"].requires_grad or any(each.requires_grad for each in decoder.parameters())


def _may_get_gradients(decoder: Any) -> bool:
    """Now, or when the pass is repeated from the same seed, as in GradCache. Both must then draw the same dropout."""
    if torch.is_grad_enabled():
        return True
    return decoder.training and any(isinstance(x, nn.Dropout) and x.training and x.p for x in decoder.modules())


def _layout(decoder: Any, x: Tensor, inputs: Survey, as_if_cached: bool) -> Layout:
    real, positions, starts = inputs.values("mask"), inputs.values("positions"), None
    padded = real is not None and not real.all()
    if positions is not None:
        jumps = np.diff(positions) != 1
        if (jumps & real[:, 1:] & real[:, :-1] if padded else jumps).any():
            # transformers looks for packed documents only where there is neither a mask nor a cache, and flash
            # attention, which we replace, wherever there is no padding.
            if (real is None and not as_if_cached) or (masks.loaded_with_flash(decoder.config) and not padded):
                starts = np.maximum.accumulate(np.pad(jumps, ((0, 0), (1, 0))) * np.arange(x.shape[1]), 1)
            else:
                masks.warn_of_joined_documents()
    return Layout((x.shape[0], x.shape[1]), x.device, real if padded else None, starts)


def _restored(decoder: Any, layout: Layout, output: Any) -> Any:
    def restore(x: Tensor) -> Tensor:
        return layout.restored(x, functools.partial(padding_free.give_up, decoder))

    last, output["last_hidden_state"] = output.last_hidden_state, restore(output.last_hidden_state)
    if output.hidden_states is not None:
        output["hidden_states"] = tuple(
            x if x is None else output.last_hidden_state if x is last else restore(x) for x in output.hidden_states
        )
    if output.get("router_logits") is not None:
        output["router_logits"] = tuple(restore(x[None]).flatten(0, 1) for x in output.router_logits)
    return output


def _stack(decoder: Any, call: dict[str, Any], cuda_graphs: bool) -> Stack | None:
    """A collector for the layers' calls, if they are worth running together and nothing looks between them."""
    x, checking = call["inputs_embeds"], registry.wants_references()
    if not (
        checking or (cuda_graphs and decoder.training and torch.is_grad_enabled() and _capture.available(x.device))
    ):
        return None
    layers = list(decoder.layers)[: decoder.config.num_hidden_layers]
    if (
        not layers
        or _asks_for(decoder, call, "output_hidden_states")
        or not all(map(decoder_layer.is_unwatched, layers))
    ):
        return None
    if checking:
        return Stack(len(layers), graphs.one_by_one)
    config, replayer = decoder.config, kept.replayers.setdefault(decoder, graphs.Replayer())
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads) * layers[0].self_attn.head_dim
    weights = config.hidden_size * (heads + 3 * config.intermediate_size)
    if not replayer.worthwhile(x.shape[0] * x.shape[1], weights):
        return None
    types = getattr(config, "layer_types", None) or [""] * len(layers)
    return Stack(len(layers), functools.partial(replayer.run, types))


def _asks_for(decoder: Any, call: dict[str, Any], output: str) -> bool:
    return bool(call.get(output, getattr(decoder.config, output, False)))
