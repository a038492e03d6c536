"""Masks that come ready-made, as key ranges where they are such: image blocks, a prefix, chunks, packed documents."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from liger_patch.hf.read.inputs import cache_of, may_wait_for, tokens_of

_ATTENTION_KINDS = ("full_attention", "sliding_attention", "chunked_attention")


def given(decoder: Any, arguments: dict[str, Any], causal: bool, from_padding: bool) -> Any:
    """The decoder's `attention_mask` with compact masks in it, or None if it has no dense one that can be.

    `from_padding` says that a multimodal model made it from padding, whose fully masked rows the plan has seen to.
    """
    mask, tokens = arguments.get("attention_mask"), tokens_of(arguments)
    if not (isinstance(mask, dict) or _is_dense(mask)) or not isinstance(tokens, Tensor):
        return None
    if arguments.get("is_causal") is False:
        return None
    cache = cache_of(arguments)
    if not _is_as_wide_as_the_keys(decoder.config, mask, tokens.shape[1], cache):
        return None  # the stock function will say what is wrong
    if not isinstance(mask, dict):
        return None if (found := compact(mask, tokens)) is mask else found
    # To SDPA no mask means a causal one, as long as the keys end with the queries.
    causal = causal and decoder.config._attn_implementation == "sdpa" and type(cache) in (type(None), DynamicCache)

    def converted(own: Any) -> Any:
        if own is None:
            return tokens.new_empty(len(tokens), 1, tokens.shape[1], 0, dtype=torch.int32) if causal else None
        return compact(own, tokens, masked_rows=from_padding)

    return mask | {kind: converted(own) for kind, own in mask.items() if kind in _ATTENTION_KINDS}


def chunked(builder: Any, **arguments: Any) -> Any:
    return compact(builder(**arguments), arguments["inputs_embeds"])


def compact(mask: Any, tokens: Tensor, masked_rows: bool = False) -> Any:
    """`mask` itself, unless each query sees one unbroken run of keys. Finding out waits for the device."""
    batch, queries = tokens.shape[:2]
    if not (_is_dense(mask) and mask.shape[:3] in ((batch, 1, queries), (1, 1, queries)) and may_wait_for(mask)):
        return mask
    seen = mask if mask.dtype == torch.bool else mask == 0
    lo, count = seen.view(torch.uint8).argmax(3), seen.sum(3)
    fits = lo + count == (seen.shape[3] - seen.flip(3).view(torch.uint8).argmax(3)) * (count > 0)
    if mask.dtype != torch.bool:  # an additive mask must hold no bias, and spreads a query that sees nothing evenly
        fits &= ((count > 0) | masked_rows) & (seen | (mask <= torch.finfo(mask.dtype).min)).all(3)
    if not fits.all():
        return mask
    # Rows start 64 bytes apart, as `Batch.mask`'s do.
    ranges = torch.nn.functional.pad(torch.stack([lo, lo + count], 3).int(), (0, 0, 0, -queries % 8))
    return ranges[:, :, :queries].expand(batch, -1, -1, -1)


def _is_as_wide_as_the_keys(config: Any, mask: Any, queries: int, cache: Any) -> bool:
    kinds = getattr(config, "layer_types", None) or [_ATTENTION_KINDS[0]]
    for kind in set(kinds) & set(_ATTENTION_KINDS):
        own: Any = mask.get(kind) if isinstance(mask, dict) else mask
        keys = queries if cache is None else cache.get_mask_sizes(queries, kinds.index(kind))[0]
        if _is_dense(own) and own.shape[3] != keys:
            return False
    return True


def _is_dense(mask: Any) -> bool:
    whole = type(mask) is Tensor and mask.dim() == 4 and mask.numel() > 0 and not mask.requires_grad
    return whole and (mask.dtype == torch.bool or mask.is_floating_point())
