"""One decoder layer for all families, on the fused halves. A layer or a call that is unusual runs its own modules."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from liger_patch.hf import keyless, layers, masks
from liger_patch.hf.attachment import is_attached, is_bare, linear_obstacle
from liger_patch.log import warn_once
from liger_patch.ops import _half_layers as halves
from liger_patch.ops._dispatch import autocast_dtype

_QKV, _GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


def layer_members(stock: Any) -> dict[str, Any]:
    @functools.wraps(stock.forward)
    def forward(self: Any, hidden_states: Tensor, *args: Any, **call: Any) -> Tensor:
        # torch.compile does its own fusing, from the single ops.
        if not torch.compiler.is_compiling() and not args and _is_plain_call(self, hidden_states, call):
            if (reason := layer_obstacle(self)) is None:
                return _forward(self._modules, hidden_states, call["attention_mask"], *call["position_embeddings"])
            warn_once(f"a layer runs op by op, as {reason}")
        return stock.forward(self, hidden_states, *args, **call)

    return {"forward": forward}


def layer_obstacle(layer: Any) -> str | None:
    """Why the layer's modules must be called one by one, if they must. This runs at every call."""
    children = layer._modules
    attention, mlp = children["self_attn"], children["mlp"]
    absorbed = {"self_attn": attention, "mlp": mlp} | _input_norms(children) | _mlp_norm(children)
    for name, module in absorbed.items():
        if not (is_attached(module) and is_bare(module)):
            return f"its {name} is hooked or not patched"
        if "norm" in name and type(module._parameters.get("weight")) is not nn.Parameter:
            return f"the weight of its {name} is sharded or computed"
    for owner, names in ((attention, _QKV), (mlp, _GATE_UP)):
        for name in names:
            if reason := linear_obstacle(name, owner._modules[name]):
                return reason
    return layers.mlp_obstacle(mlp)


def _is_plain_call(layer: Any, x: Tensor, call: dict[str, Any]) -> bool:
    attention, mask, blind = layer._modules["self_attn"], call.get("attention_mask"), call.get(keyless.KEYWORD)
    cos, sin = call.get("position_embeddings") or (None, None)
    return (
        mask is not None
        and masks.is_compact(mask)
        and all(call.get(name) is None for name in masks.CACHE_NAMES)
        and type(x) is type(cos) is type(sin) is Tensor
        and not (cos.requires_grad or sin.requires_grad)
        and x.device == cos.device == mask.device
        and x.shape[:2] == (mask.shape[0], mask.shape[2])
        and cos.shape == sin.shape
        and cos.shape[0] in (1, x.shape[0])
        and cos.shape[1:] == (x.shape[1], attention.head_dim)
        and not (attention.training and attention.attention_dropout)
        and not call.get("output_attentions", attention.config.output_attentions)
        and (blind is None or blind.queries(mask) is None)
    )


def _input_norms(children: dict[str, Any]) -> dict[str, Any]:
    inner = children["self_attn"]._modules
    heads = {"q_norm": inner["q_norm"], "k_norm": inner["k_norm"]} if "q_norm" in inner else {}
    return {"input_layernorm": children["input_layernorm"]} | heads


def _mlp_norm(children: dict[str, Any]) -> dict[str, Any]:
    # Gemma 2 and 3 also normalise each half's output, and give Llama's name for this norm to one of those.
    name = "pre_feedforward_layernorm" if "pre_feedforward_layernorm" in children else "post_attention_layernorm"
    return {name: children[name]}


def _forward(children: dict[str, Any], x: Tensor, mask: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    attention, mlp, dtype = children["self_attn"], children["mlp"], autocast_dtype(x)
    sandwiched = "pre_feedforward_layernorm" in children
    norms, (mlp_norm,) = _input_norms(children).values(), _mlp_norm(children).values()
    gains, gain = [norm.weight for norm in norms], mlp_norm.weight
    qkv, gate_up = _linears(attention, _QKV), _linears(mlp, _GATE_UP)
    present = [each for each in (*qkv, *gate_up) if each is not None]
    # Anything amiss goes through the single ops, whose checks name it.
    fused = halves.on_kernels(x.device, dtype, x.shape[2], attention.head_dim)
    fused = fused and x.numel() > 0 and _agree(x, dtype, present, [*gains, gain], attention.head_dim)
    if fused and any(each.dtype != dtype for each in present):
        qkv, gate_up = ([each if each is None else each.to(dtype) for each in group] for group in (qkv, gate_up))

    softcap = attention.__dict__.get("attn_logit_softcapping")
    settings = halves.Attention(
        [layers.norm_settings(norm) for norm in norms],
        attention.head_dim,
        float(attention.scaling),
        softcap and float(softcap),
    )
    heads, x = halves.attend(x, cos, sin, mask[:, 0] if mask.shape[3] else None, settings, gains, qkv, fused)
    update = attention.o_proj(heads)
    x = x + (children["post_attention_layernorm"](update) if sandwiched else update)
    product, x = halves.gate(x, layers.norm_settings(mlp_norm), layers.activation_of(mlp), gain, gate_up, fused)
    update = mlp.down_proj(product)
    return x + (children["post_feedforward_layernorm"](update) if sandwiched else update)


def _linears(owner: Any, names: tuple[str, ...]) -> list[Tensor | None]:
    return [owner._modules[name]._parameters[kind] for name in names for kind in ("weight", "bias")]


def _agree(x: Tensor, dtype: torch.dtype, linears: list[Tensor], gains: list[Tensor], head_size: int) -> bool:
    return (
        all(each.dtype == dtype or autocast_dtype(each) == dtype for each in linears)
        and all(each.device == x.device and each.dtype != torch.float64 for each in gains)
        and gains[0].shape == gains[-1].shape == x.shape[2:]
        and all(each.shape == (head_size,) for each in gains[1:-1])
    )
