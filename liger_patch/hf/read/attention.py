"""Self-attention, and the rotary embedding that feeds it."""

from typing import Any

from liger_patch.engine.blocks import Attention
from liger_patch.engine.run import Unsupported
from liger_patch.hf.read.linear import group
from liger_patch.hf.read.module import Reader, is_number
from liger_patch.hf.read.norm import norm


def attention(reader: Reader, name: str, module: Any, norms_span_heads: bool = False, gated: bool = False) -> Attention:
    children = module._modules
    scale, softcap = module.scaling, module.attn_logit_softcapping if module._liger_caps else None
    if not are_plain(scale, softcap):
        raise Unsupported(f"the scale or the cap of {name} is not a positive number")
    norms = ("q_norm", "k_norm") if children.keys() & {"q_norm", "k_norm"} else ()
    return Attention(
        name,
        group(reader, name, module, *(("qkv_proj",) if "qkv_proj" in children else ("q_proj", "k_proj", "v_proj"))),
        group(reader, name, module, "o_proj"),
        module.head_dim,
        float(scale),
        softcap and float(softcap),
        tuple(norm(reader, f"{name}.{each}", children.get(each)) for each in norms),
        norms_span_heads and bool(norms),
        rotates=bool(vars(module).get("use_rope", True)),  # every fourth of SmolLM3's does not
        gated=gated,
    )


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
