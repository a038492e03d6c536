"""`generate()`: transformers prepares the call, and where we can serve it, our loop takes the place of its own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation import GenerateDecoderOnlyOutput, PrefixConstrainedLogitsProcessor

from liger_patch.hf import decoder_layer, kept, masks, rotary, survey, token_loop
from liger_patch.hf.attachment import runs_ours
from liger_patch.hf.attention import dropout_of
from liger_patch.hf.changes import Witness
from liger_patch.hf.inspection import is_bare, is_hooked, linear_obstacle, reaches_class_forward
from liger_patch.hf.layout import Layout
from liger_patch.hf.padding_free import is_known
from liger_patch.hf.stepper import Stepper, around_the_layers
from liger_patch.log import warn_once
from liger_patch.ops import _capture
from liger_patch.ops._decoder_layer import on_kernels

_INPUTS = ("attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep", "tokenizer")
# Our loop calls none of these, so it serves only a model that has not changed them.
_BYPASSED = ("_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def members(stock: Any) -> dict[str, Any]:
    if getattr(stock, "_sample", None) is not GenerationMixin._sample:
        return {}

    @functools.wraps(stock._sample)
    def _sample(self: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        wanted = "_liger_generates" in vars(self) and not args
        with torch.cuda.device(self.device if wanted and self.device.type == "cuda" else -1):  # a new thread is on 0
            output = _generate(self, input_ids, **kwargs) if wanted else None
        return stock._sample(self, input_ids, *args, **kwargs) if output is None else output

    return {"_sample": _sample}


def obstacle(model: Any) -> str | None:
    """Why a graph cannot stand in for this model's steps, if it cannot. This runs at every call."""
    decoder = model.base_model
    for name in ("_sample", *_BYPASSED):
        own = getattr(getattr(model, name), "__func__", None)
        if getattr(own, "__wrapped__", None) is not getattr(GenerationMixin, name) is not own:
            return f"the model has its own {name}"
    ours = runs_ours(model) and runs_ours(decoder) and reaches_class_forward(model)
    if not ours or is_hooked(model) or "_hf_hook" in vars(model):
        return "the model is hooked, or its attention is not patched"
    if model._compiled_call_impl is not None or decoder._compiled_call_impl is not None:
        return "the model is compiled"
    if not getattr(model.config, "is_causal", True):
        return "it is not causal"
    if reason := masks.obstacle(decoder) or linear_obstacle("lm_head", model.lm_head):
        return reason
    for name, module in (("the decoder", decoder), *around_the_layers(decoder)):
        if not (is_bare(module) and is_known(module, decoder, ("torch.nn.", "transformers."))):
            return f"{name} is hooked or replaced"
    if rotary.follows_length(decoder):
        return "its rotary frequencies change with the length"
    x = model.lm_head.weight.new_empty(0, 0, model.config.hidden_size)
    for index, layer in enumerate(decoder.layers):
        if layer.self_attn.layer_idx != index:
            return "a layer's layer_idx is not its place"
        if not decoder_layer.is_unwatched(layer):
            return "a layer is hooked, compiled or not patched"
        if isinstance(found := decoder_layer.read_for(layer, x), str):
            return f"in a layer, {found}"
        if layer.training and dropout_of(layer.self_attn):
            return "attention has dropout"
    return None


def _generate(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **inputs: Any,
) -> Any:
    """None where the call is left to transformers' loop."""
    if torch.compiler.is_compiling() or not on_kernels(model.device, model.dtype):
        return None
    cache_name = next((name for name in masks.CACHE_NAMES if inputs.get(name) is not None), "")
    cache, embeddings = inputs.get(cache_name), inputs.get("inputs_embeds")
    tokens = input_ids if embeddings is None else embeddings
    reason = "the ranks generate in step" if synced_gpus else obstacle(model)
    reason = reason or _call_obstacle(model, tokens, generation_config, stopping_criteria, cache, inputs)
    if reason is None:
        real = survey.Survey(inputs.get("attention_mask"), None).values("mask")
        if real is not None and not (real[:, -1].all() and (real[:, 1:] >= real[:, :-1]).all()):
            reason = "the prompts are not padded on the left"
    if reason is not None:
        warn_once(f"generate() takes transformers' loop, as {reason}")
        return None

    batch, length = tokens.shape[:2]
    layout = Layout((batch, length), tokens.device, None if real is None or real.all() else real, None)
    positions = inputs.get("position_ids")
    prompt = {"input_ids" if embeddings is None else "inputs_embeds": tokens}
    prompt["position_ids"] = torch.arange(length, device=tokens.device)[None] if positions is None else positions
    windows = [layer.sliding_window if layer.is_sliding else None for layer in cache.layers]  # type: ignore[union-attr]
    with kept.borrowed(model.base_model, Stepper) as stepper:
        logits = stepper.prefill(model, prompt, layout, windows, stopping_criteria.max_length - input_ids.shape[1])
        if logits is None:
            return None
        graphed = vars(model)["_liger_generates"] == "graphs" and _capture.available(tokens.device)
        step: Callable[..., torch.Tensor] = functools.partial(stepper.step, model, graphed=graphed)
        if any(map(_may_change_the_model, (*logits_processor, *stopping_criteria, streamer))):
            step = _watchful_step(model, stepper, graphed)
        made = token_loop.generate(
            input_ids, logits, step, logits_processor, stopping_criteria, generation_config, streamer
        )
        if not generation_config.return_dict_in_generate:
            return made.sequences
        steps = made.sequences.shape[1] - input_ids.shape[1] - 1
        stepper.export(cache, steps, length + steps)
        return GenerateDecoderOnlyOutput(**made._asdict(), **{cache_name: cache})


def _may_change_the_model(callback: Any) -> bool:
    own = callback is not None and not type(callback).__module__.startswith("transformers.")
    return own or isinstance(callback, PrefixConstrainedLogitsProcessor)


def _watchful_step(model: Any, stepper: Stepper, graphed: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    """The caller's code runs between the steps, and may switch an adapter or add a hook, which no graph would see."""
    witness = Witness(model)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        changed = witness.saw_a_change()
        if changed and (reason := obstacle(model)):
            raise RuntimeError(f"the model changed during generate(), and {reason}; patch with fast_generate=False")
        return stepper.step(model, tokens, graphed and not changed)

    return step


def _call_obstacle(
    model: Any, tokens: Any, config: Any, criteria: Any, cache: Any, inputs: dict[str, Any]
) -> str | None:
    if torch.is_grad_enabled():
        return "gradients are on"
    outputs = ("output_attentions", "output_hidden_states")
    if any(getattr(config, x) or inputs.get(x) for x in outputs) or config.prefill_chunk_size or config.is_assistant:
        return "the call asks for attentions, hidden states, a chunked prefill or assistance"
    plain = type(cache) is DynamicCache and not getattr(cache, "_is_user_defined", False) and not cache.offloading
    plain = plain and len(cache.layers) == len(model.base_model.layers) and not cache.get_seq_length()
    if not (
        plain
        and inputs.get("use_cache")
        and all(type(x) in (DynamicLayer, DynamicSlidingWindowLayer) for x in cache.layers)
    ):
        return "the call chooses its cache"
    known = (*_INPUTS, *masks.CACHE_NAMES, *outputs)
    if extra := [name for name, value in inputs.items() if name not in known and value is not None]:
        return f"the call passes {extra[0]}"
    batch, length = tokens.shape[:2]
    usual = survey.has_usual_shapes(inputs, batch, length)
    if not (usual and batch and length and tokens.device == model.device and criteria.max_length is not None):
        return "the inputs are unusual in shape or device"
    return None
