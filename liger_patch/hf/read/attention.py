"""Self-attention, and the rotary embedding that feeds it."""

import functools
from typing import Any

from liger_patch.engine.blocks import Attention
from liger_patch.engine.blocks.shared_attention import SharedAttention
from liger_patch.engine.run import Unsupported
from liger_patch.hf.read.linear import group
from liger_patch.hf.read.module import Reader, is_number
from liger_patch.hf.read.norm import norm, weightless


def attention(
    reader: Reader, name: str, module: Any, norms_span_heads: bool = False, gated: bool = False
) -> Attention | SharedAttention:
    children = module._modules
    scale, softcap = module.scaling, module.attn_logit_softcapping if module._liger_caps else None
    if not are_plain(scale, softcap):
        raise Unsupported(f"the scale or the cap of {name} is not a positive number")
    linears = functools.partial(group, reader, name, module)
    settings: tuple[int, float, Any] = module.head_dim, float(scale), softcap and float(softcap)
    if borrows_keys(module):
        q_norm = norm(reader, f"{name}.q_norm", children.get("q_norm"))
        return SharedAttention(name, linears("q_proj"), linears("o_proj"), *settings, q_norm)
    keys_as_values = getattr(module, "v_proj", True) is None
    qkv = ("qkv_proj",) if "qkv_proj" in children else ("q_proj", "k_proj", "v_proj")[: 2 if keys_as_values else 3]
    projections = linears(*qkv), linears("o_proj")
    normed = ("q_norm", "k_norm") if children.keys() & {"q_norm", "k_norm", "v_norm"} else ()
    norms = tuple(norm(reader, f"{name}.{each}", children.get(each)) for each in normed)
    if "v_norm" in children and (norms_span_heads or weightless(f"{name}.v_norm", module.v_norm) != norms[0].eps):
        raise Unsupported("the norms of q and v differ")
    return Attention(
        name,
        *projections,
        *settings,
        norms,
        norms_span_heads and bool(norms),
        rotates=bool(vars(module).get("use_rope", True)),  # every fourth of SmolLM3's does not
        gated=gated,
        norms_values="v_norm" in children,
        keys_as_values=keys_as_values,
        sinks=reader.tensor(name, module, "sinks") if hasattr(module, "sinks") else None,
    )


def borrows_keys(mixer: Any) -> bool:
    """From the last layer of its type that has its own. Such a layer has no place in the cache."""
    return bool(mixer.__dict__.get("is_kv_shared_layer"))


def lends_keys(mixer: Any) -> bool:
    return bool(mixer.__dict__.get("store_full_length_kv"))


def mixer_of(layer: Any) -> Any:
    """A layer's attention, or what a hybrid has in its place."""
    children = layer._modules
    return children["linear_attn" if "linear_attn" in children else "self_attn"]


def attentions_of(decoder: Any) -> list[Any]:
    return [layer.self_attn for layer in decoder.layers if hasattr(layer, "self_attn")]


def are_plain(scale: Any, softcap: Any) -> bool:
    """Whether the kernels take these as they are."""
    return all(x is None or (is_number(x) and x > 0) for x in (scale, softcap))


def dropout_of(module: Any) -> float:
    """What it drops in training."""
    return module.__dict__.get("attention_dropout") or module.__dict__.get("dropout") or 0


def loaded_with_flash(config: Any) -> bool:
    return "flash" in (config._attn_implementation or "")


def follows_length(decoder: Any) -> bool:
    """Whether the rotary frequencies are picked by a call's largest position."""
    rotary = decoder._modules.get("rotary_emb")
    kinds = str((getattr(decoder.config, "rope_parameters", ""), getattr(rotary, "rope_type", "")))
    return any(kind in kinds for kind in ("dynamic", "longrope"))
