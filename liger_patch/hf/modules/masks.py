"""The compact mask: int32 `[B,1,Q,2]`, each query's range of keys; `[B,1,Q,0]` stands for plain causal attention.

It is a 4-D tensor because transformers hands those through untouched.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils

from liger_patch.engine.batch import Batch, upload
from liger_patch.hf.compat.configs import ConfigNaming
from liger_patch.hf.modules import two_way
from liger_patch.hf.plan import packing
from liger_patch.hf.read.attention import loaded_with_flash
from liger_patch.hf.read.inputs import CACHE_NAMES, cache_of, is_compact, is_empty, may_wait_for, restarts

_TWO_WAY = ("create_bidirectional_mask", "create_bidirectional_sliding_window_mask")
BUILDERS = ("create_causal_mask", "create_sliding_window_causal_mask", *_TWO_WAY)
# Any other argument that is set shapes the mask in a way that ranges cannot describe.
_UNDERSTOOD = ("config", "inputs_embeds", "attention_mask", "position_ids", "is_first_iteration", *CACHE_NAMES)


def to_dense(mask: Tensor, keys: int) -> Tensor:
    key = torch.arange(keys, device=mask.device)
    if mask.shape[3] == 0:
        return key <= key[None, None, keys - mask.shape[2] :, None]
    return (key >= mask[..., :1]) & (key < mask[..., 1:])


def build(builder: Callable[..., Any], **arguments: Any) -> Any:
    """Call one of transformers' mask builders so that it makes a compact mask where one will do."""
    config = arguments["config"]
    understood = all(name in _UNDERSTOOD or value is None for name, value in arguments.items())
    understood = understood and builder.__name__ not in _TWO_WAY
    if isinstance(batch := arguments.get("attention_mask"), Batch):
        if not (understood or batch.sees_ahead):
            raise RuntimeError(f"{builder.__name__} needs more than key ranges; patch with attention=False")
        if batch.starts is not None and arguments.get("position_ids") is None and not loaded_with_flash(config):
            batch.starts = None  # GPT-OSS does not look for packed documents in every release
            packing.warn(packing.NO_PACKING)
        if batch.sees_ahead:
            return two_way.build(builder, batch, arguments)
        return batch.mask(config.sliding_window if "sliding" in builder.__name__ else None)
    if not understood or not getattr(config, "is_causal", True):
        return builder(**arguments)
    positions, padding = arguments.get("position_ids"), arguments.get("attention_mask")
    cache = next((arguments[name] for name in CACHE_NAMES if name in arguments), None)
    # transformers looks for packed documents only where there is neither a mask nor a cache.
    packable = padding is None and cache is None
    if not packable and loaded_with_flash(config) and restarts(positions, padding):
        unpadded = padding is None or bool(padding.all())
        if unpadded and (cache is None or not cache.get_seq_length()):
            # The implementation that we replace keeps these documents apart, so we must too.
            arguments |= {name: None for name in ("attention_mask", *CACHE_NAMES) if name in arguments}
            packable = True
        else:
            packing.warn(packing.MASK_OR_CACHE)
    return builder(**arguments | {"config": ConfigNaming(config, "liger", positions if packable else None)})


def recurrent(builder: Callable[..., Any], **arguments: Any) -> Any:
    """The mask of the recurrent layers: attention's where a row holds several documents, and otherwise stock's."""
    if isinstance(batch := arguments.get("attention_mask"), Batch):
        if batch.token_index is not None or batch.starts is not None:
            return batch.mask(None)
        return None if batch.real is None else upload(batch.real, batch.device)
    real = builder(**arguments)
    if real is not None or arguments.get("position_ids") is None or not is_empty(cache_of(arguments)):
        return real
    mask = build(masking_utils.create_causal_mask, **arguments)
    return mask if is_compact(mask) and mask.shape[3] else None


def _mask(**call: Any) -> Tensor:
    """Our entry in transformers' mask interface."""
    batch, queries, keys, device = call["batch_size"], call["q_length"], call["kv_length"], call["device"]
    offset, window = call["q_offset"] - call["kv_offset"], call.get("local_size")
    # Only a mask with more to it than causality is denied the skip, so most batches are spared this search.
    positions = None if call["allow_is_causal_skip"] else call["config"].packed_positions

    span = None
    if call["attention_mask"] is not None:
        real = masking_utils.prepare_padding_mask(call["attention_mask"], keys, call["kv_offset"])
        real = real[:, call["kv_offset"] : call["kv_offset"] + keys]
        start, key = real.int().argmax(1, keepdim=True), torch.arange(keys, device=device)
        end = start + real.sum(1, keepdim=True)
        facts = torch.stack([real.all(), (((key >= start) & (key < end)) == real).all()])
        unpadded, unbroken = facts.tolist() if may_wait_for(facts) else (False, False)
        if not unbroken:
            return masking_utils.sdpa_mask(**call | {"allow_is_causal_skip": False})
        span = None if unpadded else (start, end)

    ends_at_last_key = not isinstance(offset, Tensor) and offset + queries == keys
    if span is None and positions is None and ends_at_last_key and (window is None or window >= keys):
        return torch.empty(batch, 1, queries, 0, dtype=torch.int32, device=device)
    hi = (torch.arange(1, queries + 1, device=device) + offset).expand(batch, -1)
    lo = torch.zeros_like(hi) if window is None else (hi - window).clamp(min=0)
    if positions is not None:
        documents = F.pad((positions.diff() != 1).cumsum(1), (1, 0))
        lo = torch.maximum(lo, torch.searchsorted(documents, documents))
    if span is not None:
        lo, hi = torch.maximum(lo, span[0]), torch.minimum(hi, span[1])
    return torch.stack([lo, hi], 2).int()[:, None]


masking_utils.AttentionMaskInterface.register("liger", _mask)
