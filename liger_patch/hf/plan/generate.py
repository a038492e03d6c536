"""Whether `generate()` runs in our loop. Its fallbacks keep the fused layers where they can, so none is strict."""

from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from liger_patch.engine import capture
from liger_patch.engine.call import LayerCall
from liger_patch.hf.compat import sharding
from liger_patch.hf.compat.classes import runs_ours
from liger_patch.hf.compat.inspection import is_hooked, is_unhooked, reaches_class_forward
from liger_patch.hf.compat.provenance import is_foreign
from liger_patch.hf.families import decoder_of, family_of, path_to_decoder
from liger_patch.hf.plan import attention, layer, loss, prefixes, query_scale
from liger_patch.hf.plan.decisions import Fallback, expected, logged
from liger_patch.hf.plan.padding import PEFT, is_known
from liger_patch.hf.plan.state import state_of
from liger_patch.hf.read.attention import follows_length, mixer_of
from liger_patch.hf.read.inputs import CACHE_NAMES, TOKEN_TYPES, has_usual_shapes, is_empty, is_given

_INPUTS = ("attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep", "tokenizer")
_OUTPUTS = ("output_attentions", "output_hidden_states")
OTHER_SEARCH = expected("the call uses beams or assistance")
# Our loop calls none of these, so it serves only a model that has not changed them.
_BYPASSED = ("_sample", "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def of_model(model: Any) -> list[LayerCall] | Fallback:
    """The layers that a graph of this model's steps will run. This is asked at every call."""
    decoder = decoder_of(model)
    if reason := _around_the_layers(model, decoder):
        return logged(reason)
    structure = state_of(decoder).structure(decoder)
    fallback = attention.of_implementation(decoder.config) or structure.attention or structure.causality
    if fallback := fallback or attention.of_direction(decoder.config, {}) or loss.of_linear(model.lm_head):
        return logged(fallback.why)
    like, calls = decoder.norm.weight.new_empty(0, 0, decoder.config.hidden_size), []
    for index, module in enumerate(decoder.layers):
        plain = module in structure.layers and is_unhooked(module) and module._compiled_call_impl is None
        if not plain or sharding.is_managed(module):
            return logged("a layer is hooked, compiled, sharded or not patched")
        if mixer_of(module).layer_idx != index:
            return logged("a layer's layer_idx is not its place")
        found = layer.without_a_call(structure.layers[module], module, like, mixer_of(module).training)
        if isinstance(found, Fallback):
            return logged(f"in a layer, {found.why}", found.remedy)
        calls.append(found)
    return calls


def _around_the_layers(model: Any, decoder: Any) -> str | None:
    for name in _BYPASSED:
        own = getattr(getattr(model, name), "__func__", None)
        # Phi-3's drops the cache at a length, and Gemma's keeps the images to the prompt.
        known: Any = name == "prepare_inputs_for_generation" and (_restart_length(model) or _media_names(model))
        known = known and own and not is_foreign(own)
        if not known and getattr(own, "__wrapped__", None) is not getattr(GenerationMixin, name) is not own:
            return f"the model has its own {name}"
    ours = runs_ours(model) and runs_ours(decoder) and reaches_class_forward(model)
    if (
        not ours
        or is_hooked(model)
        or "_hf_hook" in vars(model)
        or model._liger_code.cls.forward is not model._liger_code.forward
    ):
        return "the model is hooked, or its attention is not patched"
    if model._compiled_call_impl is not None or decoder._compiled_call_impl is not None:
        return "the model is compiled"
    between = path_to_decoder(model)[1:-1]
    if between and not (loss.is_unobstructed([model, *between, decoder]) and all(map(is_unhooked, between))):
        return "the multimodal model around the decoder is hooked or replaced"
    for name, module in (("the decoder", decoder), *outside_the_layers(decoder)):
        if not (is_unhooked(module) and is_known(module, decoder, ("torch.nn.", "transformers.", *PEFT))):
            return f"{name} is hooked or replaced"
    if follows_length(decoder) and not has_long_rope(decoder):
        return "its rotary frequencies change with the length"
    return None


def outside_the_layers(decoder: Any) -> list[tuple[str, Any]]:
    children = [(name, child) for name, child in decoder.named_children() if child is not decoder.layers]
    return [pair for name, child in children for pair in child.named_modules(prefix=name)]


def has_long_rope(decoder: Any) -> bool:
    """It has one set of frequencies up to a length, and another beyond."""
    return getattr(decoder._modules.get("rotary_emb"), "rope_type", None) == "longrope"


def _restart_length(model: Any) -> int | None:
    family = family_of(model.config.model_type)
    return getattr(model.config, family.restarts_at, None) if family and family.restarts_at else None


def _media_names(model: Any) -> tuple[str, ...]:
    names = getattr(model.base_model, "_liger_media", ())
    return tuple(name for name in names if name not in _INPUTS)


def media_of(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The inputs that belong to the prompt alone, such as its images and the marks on their tokens."""
    names = _media_names(model)
    media = {name: inputs[name] for name in names if is_given(inputs.get(name))}
    types = {name: x for name in TOKEN_TYPES if names and (x := inputs.get(name)) is not None}
    return media | types if media or any(x.any() for x in types.values()) else {}


def of_call(model: Any, tokens: Any, config: Any, criteria: Any, cache: Any, inputs: dict[str, Any]) -> Fallback | None:
    if torch.is_grad_enabled():
        return logged("gradients are on")
    if any(getattr(config, x) or inputs.get(x) for x in _OUTPUTS) or config.prefill_chunk_size or config.is_assistant:
        return logged("the call asks for attentions, hidden states, a chunked prefill or assistance")
    plain = type(cache) is DynamicCache and not getattr(cache, "_is_user_defined", False) and not cache.offloading
    # The last layers may borrow their keys. Depending on the release, a cache has a placeholder for each, or nothing.
    own = len(decoder_of(model).layers) - getattr(decoder_of(model).config, "num_kv_shared_layers", 0)
    plain = plain and len(cache.layers) in (own, len(decoder_of(model).layers)) and is_empty(cache)
    kinds = DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer
    plain = plain and all(type(x) in kinds and not getattr(x, "record_past", False) for x in cache.layers[:own])
    if not (plain and inputs.get("use_cache")):
        return logged("the call chooses its cache", "leave out the cache, cache_implementation and use_cache")
    media = _media_names(model)
    known = (*_INPUTS, *CACHE_NAMES, *_OUTPUTS, *media, *(TOKEN_TYPES if media else ["mm_token_type_ids"]))
    if extra := [name for name, value in inputs.items() if is_given(value) and name not in known]:
        return logged(f"the call passes {extra[0]}")
    batch, length = tokens.shape[:2]
    usual = has_usual_shapes(inputs, batch, length)
    if not (usual and batch and length and tokens.device == model.device and criteria.max_length is not None):
        return logged("the inputs are unusual in shape or device")
    return None


def of_graphs(model: Any, device: torch.device) -> Fallback | None:
    if vars(model)["_liger_generates"] != "graphs" or not capture.available(device):
        return expected("cuda_graphs=False, or they cannot be captured here")
    for module in (*model.lm_head.modules(), *decoder_of(model).embed_tokens.modules()):
        if "trainable_tokens_delta" in module._modules and not (module.merged or module.disable_adapters):
            return logged("PEFT uploads the indices of trainable tokens at each step", "call merge_adapter() first")
    return None


def are_rows_alike(model: Any) -> bool:
    """Whether rows with the same prompt may share one prefill."""
    decoder = decoder_of(model)
    around = [each for _, each in outside_the_layers(decoder)] + list(model.lm_head.modules())
    differ = state_of(decoder).structure(decoder).prefixes or prefixes.of_modules(around)
    return decoder._liger_shares_prefixes and not differ


def of_prompts(model: Any, real: Any, positions: torch.Tensor, most_new: int) -> Fallback | None:
    """`real` is the mask on the host."""
    if real is not None and not (real[:, -1].all() and (real[:, 1:] >= real[:, :-1]).all()):
        return logged("the prompts are not padded on the left", "set the tokenizer's padding_side to 'left'")
    if positions.dim() == 3:  # each step has one position a row, which all three axes of an image take
        if not (positions[-3:, :, -1] == positions[-1, :, -1]).all():
            return logged("a prompt ends within an image")
        positions = positions[-3:].amax(0)
    decoder = decoder_of(model)
    if (first := query_scale.first_scaled(decoder.config)) and int(positions.max()) + most_new > first:
        return logged(f"the text may grow past {first} tokens, where queries are scaled", "lower max_new_tokens")
    spans = [(_restart_length(model), positions.shape[1], positions.shape[1])]
    if has_long_rope(decoder):
        limit = decoder.rotary_emb.config.rope_parameters["original_max_position_embeddings"]
        spans.append((limit, int(positions.max()) + 1, int(positions[:, -1].max()) + 1))
    for limit, prompt, last in spans:
        # The lengths that the prompt, the first step and the last step show to the model must be on one side.
        if limit and len({length > limit for length in (prompt, last + 1, last + most_new - 1)}) > 1:
            return logged(f"the text may grow past {limit} tokens, where this model changes", "lower max_new_tokens")
    return None
