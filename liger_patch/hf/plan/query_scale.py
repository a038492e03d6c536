"""Ministral 3 scales its queries from a position on. The fused layer does not, so it serves calls that stay before."""

from typing import Any

from torch import Tensor

from liger_patch.hf.plan.decisions import Fallback, logged
from liger_patch.hf.read.inputs import HostInputs, cache_of, may_wait_for, tokens_of


def first_scaled(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("llama_4_scaling_beta") else None


def of_call(config: Any, arguments: dict[str, Any], inputs: HostInputs | None) -> Fallback | None:
    if (first := first_scaled(config)) is None or (tokens := tokens_of(arguments)) is None:
        return None
    positions, cache = arguments.get("position_ids"), cache_of(arguments)
    if not isinstance(positions, Tensor):
        before = may_wait_for(tokens) and tokens.shape[1] + (0 if cache is None else cache.get_seq_length()) <= first
    else:
        before = may_wait_for(positions) and ((inputs.on_host(positions) if inputs else positions) < first).all()
    return None if before else logged(f"the model scales its queries from position {first} on")
