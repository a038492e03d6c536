"""Whether a gated delta layer runs on our kernels, fused or as its own module."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionLayer

from liger_patch import registry
from liger_patch.engine.blocks.delta import OPS
from liger_patch.hf.plan.decisions import Fallback, expected, logged
from liger_patch.ops.internal import LARGEST_DELTA_HEAD, autocast_dtype

PREFIXES = expected("the recurrent layers cannot fork their state")
HOLES = logged("the mask has holes, over which a recurrent state decays", "pad on one side")
GRAPHS = expected("the recurrent layers hand their state to a cache", "pass use_cache=False")
_NOT_ON_TRITON = expected("its convolution or its recurrence does not run on Triton")
_CONTINUED = logged("a recurrent layer continues a cache, or its cache is of another kind than usual")


def mixers(decoder: Any) -> list[Any]:
    return [layer.linear_attn for layer in decoder.layers if hasattr(layer, "linear_attn")]


def on_kernels(module: Any, x: Tensor) -> bool:
    fits = max(module.head_k_dim, module.head_v_dim) <= LARGEST_DELTA_HEAD
    return fits and _on_triton(x.device, autocast_dtype(x))


@torch.compiler.assume_constant_result
def _on_triton(device: torch.device, dtype: torch.dtype) -> bool:
    return registry.wants_references() or registry.all_on_triton(OPS, device, dtype)


@torch.compiler.assume_constant_result
def _only_on_torch(device: torch.device, dtype: torch.dtype) -> bool:
    return registry.all_on_torch(OPS[:2], device, dtype)


def is_ours(module: Any, arguments: dict[str, Any]) -> bool:
    """For the module's own `forward`.

    transformers' functions may lead to another library's kernels, which are faster than plain torch, and which take
    documents by keywords of their own.
    """
    if arguments.get("liger_documents") is not None:
        return True
    x = arguments["hidden_states"]
    return not (
        any(arguments.get(name) is not None for name in ("cu_seq_lens_q", "seq_idx"))
        or max(module.head_k_dim, module.head_v_dim) > LARGEST_DELTA_HEAD
        or _only_on_torch(x.device, autocast_dtype(x))
    )


def of_layer(module: Any, x: Tensor, cache: Any, starts_cache: bool) -> Fallback | None:
    """For the fused layer, which fills a cache but does not read one."""
    if not _on_triton(x.device, autocast_dtype(x)):
        return _NOT_ON_TRITON
    if cache is None:
        return None
    own = cache.layers[module.layer_idx : module.layer_idx + 1] if type(cache) is DynamicCache else []
    return (
        None if starts_cache and [*map(type, own)] == [LinearAttentionLayer] and not own[0].record_past else _CONTINUED
    )
