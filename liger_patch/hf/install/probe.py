"""A tiny model with all that is peculiar to a large one, and what it computes."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from liger_patch.hf.compat.provenance import callees, undecorated
from liger_patch.hf.compat.rebinding import rebind
from liger_patch.hf.families import Family, decoder_of
from liger_patch.hf.modules.masks import BUILDERS
from liger_patch.hf.plan import query_scale, recurrence
from liger_patch.hf.read.experts import router_of
from liger_patch.hf.read.inputs import CACHE_NAMES, TOKEN_TYPES

_OUTER = {
    "tie_word_embeddings": False, "output_attentions": False, "output_hidden_states": False, "return_dict": True,
    "_attn_implementation": "eager", "_experts_implementation": None, "_liger_probe": True,
}  # fmt: skip
_TINY = {
    "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 32, "rms_norm_eps": 0.1,
    "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
# Set only where the real config uses them, to values that are small and make a difference at this size.
_WHERE_USED = {
    "sliding_window": 3, "attention_chunk_size": 3, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0,
    "num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "top_k_experts": 2, "decoder_sparse_step": 1,
    "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "intermediate_size_mlp": 8,
    "mlp_only_layers": [], "moe_layers": [1], "cross_attention_layers": [], "output_router_logits": False,
    "router_aux_loss_coef": 0.5,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 4, "linear_value_head_dim": 8,
    "vocab_size_per_layer_input": 32, "hidden_size_per_layer_input": 4, "laurel_rank": 4,
}  # fmt: skip
_PER_LAYER = ("layer_types", "no_rope_layers", "activation_sparsity_pattern")


def is_probe(model: Any) -> bool:
    return getattr(model.config, "_liger_probe", False)


def shrunk(config: Any, family: Family) -> Any:
    whole = copy.deepcopy(config)
    tiny = whole.get_text_config()
    tiny.per_layer_config = None
    # The head size stays, as some rotary settings are lists of that length. Some families take it from the width.
    tiny.head_dim = getattr(tiny, "head_dim", None) or tiny.hidden_size // tiny.num_attention_heads
    changes = _TINY | {name: value for name, value in _WHERE_USED.items() if getattr(tiny, name, None)}
    # An added family may have the setting and still count on its heads to fill the width, as Helium does.
    filled = family.is_added and tiny.hidden_size == tiny.num_attention_heads * tiny.head_dim
    changes["hidden_size"] = 16 if hasattr(type(tiny), "head_dim") and not filled else 4 * tiny.head_dim

    lists = {name: values for name in _PER_LAYER if (values := getattr(tiny, name, None))}
    kinds = sorted(set(zip(*lists.values(), strict=False))) or [()]
    if kinds == [("linear_attention",)]:  # transformers' cache needs a layer with keys
        kinds.append(("full_attention",))
    shares = bool(getattr(tiny, "num_kv_shared_layers", 0))
    kinds *= 2 if shares or len(kinds) == 1 else 1  # two show what happens between layers
    changes |= {name: [kind[place] for kind in kinds] for place, name in enumerate(lists)}
    changes |= {"num_hidden_layers": len(kinds)} | ({"num_kv_shared_layers": len(kinds) // 2} if shares else {})
    changes["intermediate_size"] = [24] * len(kinds) if isinstance(vars(tiny).get("intermediate_size"), list) else 24
    if tiny.model_type in ("gemma", "gemma2"):  # whose masks ignore it, so it would take attention out of the check
        changes["use_bidirectional_attention"] = None
    if tiny is not whole and whole.model_type.startswith("gemma4"):  # which looks it up in place of an image's tokens
        changes["pad_token_id"] = 0
    if hasattr(tiny, "mlp_only_layers"):
        dense = not getattr(tiny, "num_experts", 0) or len({*(tiny.mlp_only_layers or ())}) >= tiny.num_hidden_layers
        changes["mlp_only_layers"] = [*range(len(kinds))] if dense else [0]
    for tower in filter(None, (getattr(whole, name, None) for name in ("vision_config", "audio_config"))):
        for name in {"depth", "num_hidden_layers"} & vars(tower).keys():
            setattr(tower, name, 1)
    for target, values in ((whole, _OUTER), (tiny, _OUTER | changes)):
        for name, value in values.items():
            setattr(target, name, value)
    return whole


def build(config: Any, family: Family) -> Any:
    """Built without storage and filled from a private generator, so that the user's random state is not touched."""
    with torch.device("meta"):
        causal, text = family.cls("ForCausalLM"), config.get_text_config()
        alone = causal and (text is config or family.needs_padding)  # else we also run the model around the decoder
        model = causal(text) if alone else family.cls("ForConditionalGeneration")(config)
    generator = torch.Generator().manual_seed(0)
    for module in (decoder_of(model), model.lm_head):  # a vision tower stays without storage
        for tensor in (*module.to_empty(device="cpu").float().parameters(), *module.buffers()):
            tensor.data.normal_(0, tensor.shape[-1] ** -0.5 if tensor.dim() > 1 else 0.7, generator=generator)
    if (delta := family.cls("GatedDeltaNet")) is not None:
        plain = _on_plain_torch(delta)
        for module in model.modules():
            module.__class__ = plain if type(module) is delta else type(module)
    return model.eval()


def _on_plain_torch(cls: Any) -> Any:
    """Where flash-linear-attention is installed, a delta layer would call it even for tensors on the CPU."""
    plain = {name: undecorated(function) for name, function in callees(cls.forward).items()}
    nested = {name: rebind(each, plain) for name, each in plain.items() if inspect.isfunction(each)}
    forward = rebind(cls.forward, plain | nested)
    return type(cls.__name__, (cls,), {"forward": forward, "__module__": cls.__module__, "_liger_stands_for": cls})


def mask_positions(model: Any) -> tuple[str, ...]:
    """The forms of `position_ids` that its decoder hands to its mask builders, which find packed documents by them."""
    decoder, text = decoder_of(model), torch.arange(2)[None]

    def builder(**arguments: Any) -> None:
        raise _Reached(arguments.get("position_ids") is not None)

    def hands_on(positions: Tensor) -> bool:
        try:
            forward = rebind(type(decoder).forward, dict.fromkeys(BUILDERS, builder))
            forward(decoder, input_ids=text, position_ids=positions, use_cache=False)
        except Exception as error:  # or it cannot take that form
            return isinstance(error, _Reached) and error.args[0]
        return False

    return tuple(form for form, x in (("text", text), ("axes", text.expand(4, 1, 2))) if hands_on(x))


class _Reached(Exception):
    pass


def results(model: Any, also_training: bool) -> list[Tensor]:
    farthest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 8
    tokens, position = torch.arange(16).view(2, 8) * 5 % 32, torch.arange(8)
    real = torch.stack([position >= 2, position < 4])
    # Stock's recurrent layers run on into the next document. The batch whose padding is dropped shows that ours do not.
    restart = 8 if recurrence.mixers(decoder_of(model)) else 5
    batches: tuple[dict[str, Any], ...] = (
        {"labels": tokens, "attention_mask": real.long(), "position_ids": position[None] + max(farthest - 8, 0)},
        {"labels": tokens, "position_ids": (position % restart)[None]},
        {"labels": tokens.masked_fill(~real | (position == 2), -100), "attention_mask": real.long()},  # can be dropped
    )
    alike = tokens.where(position > 4, tokens[:1])
    batches += ({"input_ids": alike, "labels": alike},)  # shares a prefix
    layers = decoder_of(model).layers
    if hasattr(model.config.get_text_config(), "router_aux_loss_coef") and any(map(router_of, layers)):
        batches += (batches[2] | {"output_router_logits": True},)
    if query_scale.first_scaled(decoder_of(model).config):
        batches += ({"labels": tokens, "position_ids": batches[0]["position_ids"]},)
    outputs = [model(**{"input_ids": tokens, "use_cache": False} | batch) for batch in batches]
    outputs += _with_an_image(model, tokens, real)
    loss: Any = sum(output.loss for output in outputs)
    parameters = [each for each in model.parameters() if each.requires_grad and not each.is_meta]
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    logits = [output.logits.detach().clone() for output in outputs]
    with torch.no_grad():
        cache = model(input_ids=tokens[:, :5], use_cache=True)[1]
        name = next((name for name in CACHE_NAMES if name in inspect.signature(model.forward).parameters), "cache")
        continued = model(input_ids=tokens[:, 5:], **{name: cache}).logits
        trained = [_in_training(model, tokens)] if also_training else []
    return [loss.detach(), logits[0][:, :-1], logits[1], logits[2][real], continued, *gradients, *trained]


def _with_an_image(model: Any, tokens: Tensor, real: Tensor) -> list[Any]:
    """The output of a padded batch with an image's masks, positions and features, if the model takes any of those."""
    config, outer = model.config, model.base_model
    types = [name for name in TOKEN_TYPES if name in inspect.signature(model.forward).parameters]
    if "language_model" not in outer._modules or not types:
        return []
    image = torch.zeros_like(real)
    image[0, 3:7] = True
    labels = tokens.masked_fill(~real | (real.cumsum(1) == 1), -100)
    batch = {"attention_mask": real.long(), "labels": labels, "use_cache": False, types[0]: image.long()}
    if not hasattr(outer, "get_rope_index"):
        return [model(tokens, **batch)]
    side, features = 2 * config.vision_config.spatial_merge_size, model.lm_head.weight[:4]
    batch |= {"pixel_values": features, "image_grid_thw": torch.tensor([[1, side, side]])}
    before = config.image_token_id, config.video_token_id
    config.image_token_id, config.video_token_id = 1, 32  # ids that the text lacks, the first within the vocabulary
    seen: Any = BaseModelOutputWithPooling(pooler_output=features)
    seen.deepstack_features = [features.flip(0)]
    outer.visual.forward = lambda *_, **__: seen  # the tower has no storage
    try:
        return [model(tokens.masked_fill(tokens == 1, 2).masked_fill(image, 1), **batch)]
    finally:
        config.image_token_id, config.video_token_id = before
        del outer.visual.forward


def _in_training(model: Any, tokens: Tensor) -> Tensor:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        logits = model.train()(input_ids=tokens, use_cache=False).logits
    model.eval()
    return logits
