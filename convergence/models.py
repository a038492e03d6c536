"""A small model of each family, with all that sets the family apart, and images for those that take them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from liger_patch.hf.families import FAMILIES

IMAGE_TOKEN, IMAGE_TOKENS = 3, 4  # its id, which text never has, and how many an image takes


class Sizes(NamedTuple):
    vocabulary: int
    hidden: int
    heads: int
    head_size: int
    window: int
    experts: int = 4  # a token goes to two of them; in Llama 4, to one of half as many


def config_for(family: str, sizes: Sizes, **changes: Any) -> Any:
    """`changes` are for the language model."""
    text, outer = _text_settings(family, sizes) | changes, _outer_settings(family, sizes.hidden)
    if outer is None:
        return AutoConfig.for_model(FAMILIES[family].text_type or family, **text)
    text["model_type"] = FAMILIES[family].text_type or {"paligemma": "gemma", "mistral3": "ministral3"}[family]
    return AutoConfig.for_model(family, text_config=text, image_token_id=IMAGE_TOKEN, **outer)


def build(config: Any, attention: str | None = "eager") -> Any:
    auto = AutoModelForCausalLM if config.get_text_config() is config else AutoModelForImageTextToText
    return auto.from_config(config, attn_implementation=attention)


def _text_settings(family: str, sizes: Sizes) -> dict[str, Any]:
    hidden, size, quarter = sizes.hidden, sizes.head_size, sizes.head_size // 8
    windowed = {"sliding_window": sizes.window, "layer_types": ["sliding_attention", "full_attention"]}
    routed = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.1, "output_router_logits": True}
    experts = routed | {"num_experts": sizes.experts, "moe_intermediate_size": hidden}
    experts |= {"shared_expert_intermediate_size": hidden}
    hybrid: dict[str, Any] = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
    hybrid |= {"linear_num_value_heads": 2, "linear_key_head_dim": hidden // 4, "linear_value_head_dim": hidden // 4}
    axes = {"rope_parameters": {"rope_type": "default", "mrope_section": [2 * quarter, quarter, quarter]}}
    shared = {"num_hidden_layers": 4, "layer_types": windowed["layer_types"] * 2, "num_kv_shared_layers": 2}  # type: ignore[operator]
    shared |= {"vocab_size_per_layer_input": sizes.vocabulary, "hidden_size_per_layer_input": 8}
    gemma4 = windowed | shared | {"global_head_dim": size, "final_logit_softcapping": 12.0}
    unified = windowed | {"global_head_dim": 2 * size, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    # Caps, windows and chunks are far below the released models', which would hardly touch a small, young model.
    extras: dict[str, dict[str, Any]] = {
        "llama4": {"num_local_experts": sizes.experts // 2, "intermediate_size_mlp": hidden, "moe_layers": [1]}
        | {"no_rope_layers": [1, 0], "attention_chunk_size": sizes.window, "floor_scale": sizes.window},
        "mllama": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
        "qwen2_moe": experts | {"mlp_only_layers": [0]},
        "qwen2_vl": axes,
        "qwen2_5_vl": axes,
        "qwen3_moe": experts,
        "qwen3_vl": axes,
        "qwen3_vl_moe": experts | axes,
        "qwen3_next": experts | hybrid,
        "qwen3_5": hybrid,
        "qwen3_5_moe": experts | hybrid,
        "gemma2": windowed | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 12.0},
        "gemma3_text": windowed,
        "gemma3": windowed,
        "gemma3n": windowed | shared | {"laurel_rank": 4, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
        "gemma4_text": windowed | gemma4 | {"enable_moe_block": True, "num_experts": sizes.experts, "top_k_experts": 2}
        | {"moe_intermediate_size": hidden, "attention_k_eq_v": True},
        "gemma4": gemma4 | {"use_double_wide_mlp": True},
        **dict.fromkeys(("gemma4_unified_text", "gemma4_unified"), unified),
        "mistral": {"sliding_window": sizes.window},
        "ministral": windowed,
        "mixtral": routed | {"num_local_experts": sizes.experts},
        "gpt_oss": routed | windowed | {"num_local_experts": sizes.experts},
        "phi3": {"sliding_window": sizes.window, "partial_rotary_factor": 0.5},
        "granite": {"logits_scaling": 3.0, "residual_multiplier": 0.7, "embedding_multiplier": 2.0}
        | {"attention_multiplier": 0.1},
        "olmo3": windowed,
        "smollm3": {"no_rope_layers": [1, 0]},
    }  # fmt: skip
    common = {"vocab_size": sizes.vocabulary, "hidden_size": hidden, "intermediate_size": 3 * hidden, "head_dim": size}
    common |= {"num_hidden_layers": 2, "num_attention_heads": sizes.heads, "num_key_value_heads": sizes.heads // 2}
    plain = {"initializer_range": hidden**-0.5, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    return common | plain | extras.get(family, {}) | ({"query_pre_attn_scalar": size} if "gemma" in family else {})


def _outer_settings(family: str, hidden: int) -> dict[str, Any] | None:
    """None for a model of text alone. Gemma 3n's vision tower would need timm."""
    qwen = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
    qwen |= {"out_hidden_size": hidden, "num_position_embeddings": 16}
    tower = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower |= {"image_size": 8, "patch_size": 4}
    widths = dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 32)
    towers: dict[str, Any] = {
        "llama4": tower | widths | {"patch_size": 2},
        "mllama": tower | {"num_global_layers": 1, "vision_output_dim": 32, "intermediate_layers_indices": [0]}
        | {"max_num_tiles": 1, "supported_aspect_ratios": [[1, 1]]},
        "qwen2_vl": qwen | {"embed_dim": 16, "hidden_size": hidden},
        "qwen2_5_vl": qwen | {"window_size": 8, "fullatt_block_indexes": [0]},
        **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), qwen | {"deepstack_visual_indexes": [0]}),
        **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), qwen),
        "gemma4_unified": None,
        "gemma3": tower | {"vision_use_head": False},
        "paligemma": tower | {"model_type": "siglip_vision_model", "projection_dim": hidden, "vision_use_head": False},
        "mistral3": tower | {"model_type": "pixtral", "patch_size": 2, "head_dim": 8},
        "gemma4": None,
    }  # fmt: skip
    own = {"gemma3": {"mm_tokens_per_image": IMAGE_TOKENS}, "paligemma": {"projection_dim": hidden}}
    return {"vision_config": towers[family], **own.get(family, {})} if family in towers else None


def with_images(config: Any, batch: dict[str, Any], generator: torch.Generator, dtype: Any = None) -> dict[str, Any]:
    """`batch` with an image of noise in place of each row's second to fifth real token, if the model has a tower."""
    if getattr(config, "vision_config", None) is None:
        return batch
    tokens, family = batch["input_ids"], config.model_type
    rows, device = len(tokens), tokens.device
    rank = batch.get("attention_mask", torch.ones_like(tokens)).cumsum(1)
    image = (rank > 1) & (rank <= 1 + IMAGE_TOKENS)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    inputs: dict[str, Any] = {"pixel_values": noise(rows, 3, 8, 8)}
    if family.startswith("qwen"):
        grid = tokens.new_tensor([[1, 4, 4]] * rows)
        inputs = {"pixel_values": noise(16 * rows, 24), "image_grid_thw": grid, "mm_token_type_ids": image.int()}
    elif family == "mllama":
        ones = tokens.new_ones(rows, 1)
        inputs = {"pixel_values": noise(rows, 1, 1, 3, 8, 8), "aspect_ratio_ids": ones}
        inputs |= {"aspect_ratio_mask": ones[..., None], "cross_attention_mask": (rank > 1).long()[..., None, None]}
    elif family == "mistral3":
        inputs["image_sizes"] = tokens.new_tensor([[8, 8]] * rows)
    elif family in ("gemma3", "paligemma"):
        inputs["token_type_ids"] = (image if family == "gemma3" else rank > 1 + IMAGE_TOKENS).long()
    inputs["input_ids"] = tokens.masked_fill(tokens == IMAGE_TOKEN, IMAGE_TOKEN + 1).masked_fill(image, IMAGE_TOKEN)
    # PaliGemma's prefix sees ahead, so it could copy its own labels.
    unlabelled = {"labels": batch["labels"].masked_fill(image, -100)} if "labels" in batch else {}
    return batch | inputs | unlabelled
