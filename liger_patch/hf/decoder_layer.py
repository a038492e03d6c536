"""One decoder layer for all families. A layer or a call that is unusual runs its own modules."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache, StaticCache

from liger_patch import registry
from liger_patch.hf import keyless, layers, liger_kernel, lora, masks, sharding
from liger_patch.hf.attachment import runs_ours, unwrapped
from liger_patch.hf.attention import are_plain, dropout_of, is_forward_mode
from liger_patch.hf.inspection import is_bare
from liger_patch.hf.stack import STACK
from liger_patch.log import warn_once
from liger_patch.ops import _decoder_layer as fused
from liger_patch.ops._dispatch import autocast_dtype
from liger_patch.ops._inference import layer_on_cache
from liger_patch.ops._layer_passes import Call
from liger_patch.reference.layer import Positions, Settings

_CHECKPOINT = "liger_checkpoint"  # a keyword of a layer's call
_CHECKPOINTER = "_gradient_checkpointing_func"
_PLAIN_CACHES = (DynamicCache, StaticCache)
_LINEARS = {"self_attn": ("q_proj", "k_proj", "v_proj", "o_proj"), "mlp": ("gate_proj", "up_proj", "down_proj")}


def layer_members(stock: Any, fuses_lora: bool = True) -> dict[str, Any]:
    own_forward = unwrapped(stock.forward)

    @functools.wraps(own_forward)
    def forward(self: Any, hidden_states: Tensor, *args: Any, **keywords: Any) -> Tensor:
        x, stack, checkpointer = hidden_states, keywords.pop(STACK, None), keywords.pop(_CHECKPOINT, None)
        # torch.compile does its own fusing, from the single ops.
        if not torch.compiler.is_compiling() and not args and (call := _call(self, x, keywords, bool(checkpointer))):
            if (cache := masks.cache_of(keywords)) is not None:
                return layer_on_cache(x, call, lambda k, v: cache.update(k, v, self.self_attn.layer_idx))
            return stack.add(x, call) if stack and stack.layers else fused.decoder_layer(x, call)
        x = stack.abandon(x) if stack else x
        if checkpointer:
            return checkpointer(functools.partial(own_forward, self, **keywords), x, *args)
        return own_forward(self, x, *args, **keywords)

    def get_checkpointer(self: Any) -> Any:
        """transformers calls this around the layer. The fused layer recomputes by itself, and less than torch would."""
        if torch.compiler.is_compiling():  # torch 2.11 reads `__dict__` through this very property, without end
            return self._liger_checkpointer
        if _CHECKPOINTER not in self.__dict__:
            raise AttributeError(_CHECKPOINTER)
        given = self.__dict__[_CHECKPOINTER]
        if not _checkpoints_itself(self):
            return given
        return lambda function, *args, **keywords: function(*args, **keywords, **{_CHECKPOINT: given})

    def set_checkpointer(self: Any, given: Any) -> None:
        self.__dict__[_CHECKPOINTER] = self.__dict__["_liger_checkpointer"] = given

    return {"forward": forward, _CHECKPOINTER: property(get_checkpointer, set_checkpointer), "_liger_lora": fuses_lora}


def is_unwatched(layer: Any) -> bool:
    """Whether the layer is ours, and nothing but its `forward` sees its input and output."""
    ours = hasattr(type(layer), "_liger_lora") and runs_ours(layer)
    ours = ours and is_bare(layer) and layer._compiled_call_impl is None
    ours = ours and not sharding.is_managed(layer)  # FSDP moves the weights between one pass and the next
    return ours and (not (layer.gradient_checkpointing and layer.training) or _checkpoints_itself(layer))


def _checkpoints_itself(layer: Any) -> bool:
    """Only in place of torch's plain checkpoint: another may offload, or choose what to keep."""
    given = layer.__dict__.get(_CHECKPOINTER)
    plain = type(given) is functools.partial and given.func is checkpoint and not given.args
    plain = plain and given.keywords.keys() <= {"use_reentrant", "preserve_rng_state"}
    ours = "forward" not in layer.__dict__ and layer._compiled_call_impl is None
    return plain and ours and runs_ours(layer)


def read(layer: Any) -> tuple[list[Any], Settings] | str:
    """The layer's parameters and settings, or why its modules must be called one by one. This runs at every call."""
    children = layer._modules
    attention, mlp = children["self_attn"], children["mlp"]
    # Gemma 2 and 3 also normalise each half's output, and give Llama's name for the MLP's norm to one of those.
    rest = ("post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")
    names = ("input_layernorm", "q_norm", "k_norm", *(rest if rest[1] in children else ("", rest[0], "")))
    norms = [(attention._modules if name in ("q_norm", "k_norm") else children).get(name) for name in names]
    for name, module in zip(("self_attn", "mlp", *names), (attention, mlp, *norms), strict=True):
        if module is not None and not (runs_ours(module) and is_bare(module)):
            rival = liger_kernel.owns(vars(module).get("forward"))
            return liger_kernel.REASON if rival else f"its {name} is hooked or not patched"
    if reason := layers.mlp_obstacle(mlp):
        return reason
    parameters, adapters = [], []
    for owner, linears in _LINEARS.items():
        for name in linears:
            if isinstance(linear := lora.read(name, children[owner]._modules[name], layer._liger_lora), str):
                return linear
            parameters += linear[0]
            adapters.append(linear[1])
    for name, norm in zip(names, norms, strict=True):
        parameters.append(None if norm is None else norm._parameters.get("weight"))
        if norm is not None and type(parameters[-1]) is not nn.Parameter:
            return f"the weight of its {name} is sharded or computed"
        if norm is not None and not layers.is_number(layers.eps_of(norm)):
            return f"the epsilon of its {name} is a tensor"
    kinds = tuple([None if norm is None else layers.norm_settings(norm) for norm in norms])
    softcap, scale = attention.attn_logit_softcapping if attention._liger_caps else None, attention.scaling
    if not are_plain(scale, softcap):
        return "the scale or the cap of its attention is not a positive number"
    activation = layers.activation_of(mlp)
    return parameters, Settings(
        kinds, tuple(adapters), attention.head_dim, float(scale), softcap and float(softcap), activation
    )


def read_for(layer: Any, x: Tensor) -> tuple[list[Any], Settings] | str:
    """`read`, unless the kernels cannot take what it finds together with the input `x`."""
    found = read(layer)
    return found if isinstance(found, str) else fused.misfit(x, autocast_dtype(x), *found) or found


def _call(layer: Any, x: Tensor, keywords: dict[str, Any], recompute: bool) -> Call | None:
    if not _is_plain_call(layer, x, keywords):
        return None
    dtype = autocast_dtype(x)
    if not (fused.on_kernels(x.device, dtype) or registry.wants_references()):
        return None
    if isinstance(found := read_for(layer, x), str):
        warn_once(f"a layer runs op by op, as {found}")
        return None
    # With gradients this call would keep its cache and draw PEFT's masks, and a recomputation needs the same ones.
    cached = masks.cache_of(keywords) is not None and not (layer.gradient_checkpointing and layer.training)
    if cached and any(adapter and adapter.dropout for adapter in found[1].adapters):
        return None
    mask, (cos, sin) = keywords["attention_mask"], keywords["position_embeddings"]
    if not layer._modules["self_attn"].__dict__.get("use_rope", True):  # every fourth of SmolLM3's
        cos, sin = torch.ones_like(cos), torch.zeros_like(sin)
    positions = Positions(cos.contiguous(), sin.contiguous(), mask[:, 0] if mask.shape[3] else None)
    return Call(positions, *found, dtype, recompute)


def _is_plain_call(layer: Any, x: Tensor, call: dict[str, Any]) -> bool:
    attention, mask, blind = layer._modules["self_attn"], call.get("attention_mask"), call.get(keyless.KEYWORD)
    cos, sin = call.get("position_embeddings") or (None, None)
    return (
        mask is not None
        and masks.is_compact(mask)
        and ((cache := masks.cache_of(call)) is None or (type(cache) in _PLAIN_CACHES and not torch.is_grad_enabled()))
        and not is_forward_mode()
        and type(x) is type(cos) is type(sin) is Tensor
        and not (cos.requires_grad or sin.requires_grad)
        and x.device == cos.device == sin.device == mask.device
        and x.dim() == 3
        and x.numel() > 0
        and x.shape[:2] == (mask.shape[0], mask.shape[2])
        and cos.shape == sin.shape
        and cos.shape[0] in (1, x.shape[0])
        and cos.shape[1:] == (x.shape[1], attention.head_dim)
        and not (attention.training and dropout_of(attention))
        and not (
            call.get("output_attentions") or ("output_attentions" not in call and attention.config.output_attentions)
        )
        and (blind is None or blind.queries(mask) is None)
    )
