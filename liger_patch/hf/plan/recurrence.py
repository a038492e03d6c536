"""Whether a gated delta layer runs on our kernels, fused or as its own module."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionLayer

from liger_patch import registry
from liger_patch.engine.blocks.delta import OPS
from liger_patch.hf.plan.decisions import Fallback, expected, logged
from liger_patch.hf.read.delta import has_huge_heads
from liger_patch.hf.read.inputs import cache_of, is_compact
from liger_patch.ops.internal import autocast_dtype

PREFIXES = expected("the recurrent layers cannot fork their state")
HOLES = logged("the mask has holes, over which a recurrent state decays", "pad on one side")
GRAPHS = expected("the recurrent layers hand their state to a cache", "pass use_cache=False")
NOT_ON_TRITON = expected("the convolution or the recurrence does not run on Triton")
# The libraries with which stock's recurrence and convolution restart, and the keyword that each reads.
RESTARTS = {"fla": "cu_seq_lens_q", "causal_conv1d": "seq_idx"}
_TOLD = logged("packed documents came by keywords that another library reads", "pass position_ids and no mask")
_CONTINUED = logged("a recurrent layer continues a cache, or its cache is of another kind than usual")


def mixers(decoder: Any) -> list[Any]:
    return [layer.linear_attn for layer in decoder.layers if hasattr(layer, "linear_attn")]


def on_kernels(module: Any, x: Tensor) -> bool:
    if has_huge_heads(module):
        return False
    return registry.wants_references() or registry.all_on_triton(OPS, x.device, autocast_dtype(x))


@torch.compiler.assume_constant_result
def _only_on_torch(device: torch.device, dtype: torch.dtype) -> bool:
    return registry.all_on_torch(OPS[:2], device, dtype)


def of_keywords(keywords: dict[str, Any]) -> Fallback | None:
    """For a call whose mask has no documents. Stock's code takes them by keyword, if it has the libraries for that."""
    told = any(library in sys.modules and keywords.get(name) is not None for library, name in RESTARTS.items())
    return _TOLD if told else None


def of_module(module: Any, arguments: dict[str, Any]) -> Fallback | None:
    """Why the module's own `forward` keeps transformers' functions. They may lead to another library's kernels."""
    if arguments.get("liger_documents") is not None:
        return None
    x = arguments["hidden_states"]
    slow = has_huge_heads(module) or _only_on_torch(x.device, autocast_dtype(x))
    return NOT_ON_TRITON if slow else of_keywords(arguments)


def of_layer(module: Any, x: Tensor, keywords: dict[str, Any], starts_cache: bool) -> Fallback | None:
    """For the fused layer, which fills a cache but does not read one."""
    if not on_kernels(module, x):
        return NOT_ON_TRITON
    if not is_compact(keywords.get("attention_mask")) and (fallback := of_keywords(keywords)):
        return fallback
    if (cache := cache_of(keywords)) is None:
        return None
    own = cache.layers[module.layer_idx : module.layer_idx + 1] if type(cache) is DynamicCache else []
    plain = [*map(type, own)] == [LinearAttentionLayer] and not own[0].record_past
    return None if starts_cache and plain else _CONTINUED
