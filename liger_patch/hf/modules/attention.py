"""The attention module: its own `forward`, with our rotary embedding, attention function and softmax bound in."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from liger_patch import ops
from liger_patch.hf.compat import provenance, replaced
from liger_patch.hf.compat.rebinding import rebind, with_softmax
from liger_patch.hf.modules import masks, rotary
from liger_patch.hf.plan import attention as decide
from liger_patch.hf.plan.call import KEYWORD
from liger_patch.hf.read.inputs import is_compact, is_forward_mode


def members(
    stock: Any, rope: bool, attention: bool, normalizer: str | None, rotation: str = "halves"
) -> dict[str, Any]:
    """`normalizer` is the op that takes the place of eager attention's softmax, if one does."""
    scope, names = inspect.unwrap(stock.forward).__globals__, dict([rotary.KINDS[rotation]] * rope)
    if normalizer:
        names["eager_attention_forward"] = with_softmax(scope["eager_attention_forward"], getattr(ops, normalizer))
    if attention:
        names["ALL_ATTENTION_FUNCTIONS"] = _AlwaysOurs(scope["ALL_ATTENTION_FUNCTIONS"])
    return {
        "forward": rebind(stock.forward, names),
        "_liger_compact": attention,
        "_liger_rotation": rotation,
        "_liger_caps": provenance.reads(stock, "attn_logit_softcapping"),  # Gemma 3 has one, and leaves it unused
        "_liger_sparse": normalizer == "sparsemax",
    }


class _AlwaysOurs(AttentionInterface):
    """Answers with our function, whichever implementation the model was loaded with."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock = stock

    def get_interface(self, name: str, eager: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(_attend, self.stock.get_interface(name, eager), eager)


def _attend(
    loaded: Callable[..., Any],
    eager: Callable[..., Any],
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Any,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    mask, compact, call = attention_mask, is_compact(attention_mask), keywords.pop(KEYWORD, None)
    call = None if torch.compiler.is_compiling() else call
    fallback = decide.of_module(module, mask, keywords, keywords.get("dropout", 0), call and call.not_causal)
    if call is not None:
        call.plan.decide("attention", fallback, module)
        if call.copies is not None:
            k, v = (call.copies.spread(x.squeeze(0).transpose(0, 1).flatten(1)) for x in (k, v))
            k, v = (x.view(1, len(x), -1, q.shape[3]).transpose(1, 2) for x in (k, v))
    if fallback is None:
        settings = {
            "scale": keywords.get("scaling"),
            "softcap": keywords.get("softcap"),
            "sinks": keywords.get("s_aux"),
        }
        return _on_kernel(q, k, v, mask, settings).transpose(1, 2), None
    # Flash attention and paged caches bring their lengths with the call, in place of a mask.
    readable = isinstance(mask, Tensor) and mask.dim() == 4
    readable |= (
        mask is None and (loaded is eager or loaded is sdpa_attention_forward) and "cu_seq_lens_q" not in keywords
    )
    if not (readable and (loaded is eager or not replaced.in_attention(module.config._attn_implementation))):
        if module._liger_sparse:
            raise ValueError("attention_normalizer='sparsemax' cannot serve this call; load the model with 'sdpa'")
        return loaded(module, q, k, v, mask, **keywords)
    needs_scores = fallback in (decide.SPARSEMAX, decide.SCORES, decide.ODD_SCALE)
    # SDPA has neither a softcap nor sinks, and drops them without a word.
    if needs_scores or keywords.get("softcap") is not None or keywords.get("s_aux") is not None or loaded is eager:
        causal = loaded is not eager and keywords.get("is_causal", getattr(module, "is_causal", True))
        return eager(module, q, k, v, _additive(mask, q, k.shape[2], causal), **keywords)
    if compact:
        mask = None if mask.shape[3] == 0 and q.shape[2] == k.shape[2] else masks.to_dense(mask, k.shape[2])
    return sdpa_attention_forward(module, q, k, v, mask, **keywords)


def _additive(mask: Tensor | None, q: Tensor, keys: int, causal: bool) -> Tensor | None:
    """The mask as eager attention takes it. `causal` is what no mask at all means."""
    if mask is None:
        if not causal or q.shape[2] == 1:
            return None
        mask = q.new_ones(1, 1, q.shape[2], keys, dtype=torch.bool).tril()
    mask = masks.to_dense(mask, keys) if is_compact(mask) else mask
    return q.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(q.dtype).min) if mask.dtype == torch.bool else mask


def _on_kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, settings: dict[str, Any]) -> Tensor:
    ranges, operands = mask[:, 0] if mask.shape[3] else None, (q, k, v, settings["sinks"])
    tracked = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)
    if q.shape[2] == 1 and not (tracked or is_forward_mode()):
        starts, lengths = (None, None) if ranges is None else ranges[:, 0].unbind(1)
        return ops.decode_attention(q, k, v, starts=starts, lengths=lengths, **settings)
    return ops.attention(q, k, v, causal=ranges is None, key_ranges=ranges, **settings)
