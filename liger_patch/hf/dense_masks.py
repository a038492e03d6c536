"""Masks that come ready-made, as key ranges where they are such: image blocks, a prefix, chunks, packed documents."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from liger_patch.hf import masks, survey

_ATTENTION_KINDS = ("full_attention", "sliding_attention", "chunked_attention")


def given(decoder: Any, call: dict[str, Any]) -> Any:
    """The decoder's `attention_mask` with compact masks in it, or None if it has no dense one that can be."""
    mask, tokens = call.get("attention_mask"), survey.tokens_of(call)
    if not (isinstance(mask, dict) or _is_dense(mask)) or not isinstance(tokens, Tensor):
        return None
    if masks.obstacle(decoder, causal=False) or call.get("is_causal") is False:
        return None
    cache = masks.cache_of(call)
    if not _is_as_wide_as_the_keys(decoder.config, mask, tokens.shape[1], cache):
        return None  # the stock function will say what is wrong
    if not isinstance(mask, dict):
        return None if (found := compact(mask, tokens)) is mask else found
    # To SDPA no mask means a causal one, as long as the keys end with the queries.
    plain = decoder.config._attn_implementation == "sdpa" and type(cache) in (type(None), DynamicCache)
    plain = plain and masks.obstacle(decoder) is None and getattr(decoder.config, "is_causal", True)
    causal = tokens.new_empty(len(tokens), 1, tokens.shape[1], 0, dtype=torch.int32) if plain else None
    # A multimodal model made these from the caller's padding, for which `keyless` keeps eager attention's rule.
    convert = functools.partial(compact, tokens=tokens, keyless=not decoder._liger_any_shape)
    return mask | {kind: causal if x is None else convert(x) for kind, x in mask.items() if kind in _ATTENTION_KINDS}


def chunked(builder: Any, **arguments: Any) -> Any:
    return compact(builder(**arguments), arguments["inputs_embeds"])


def compact(mask: Any, tokens: Tensor, keyless: bool = False) -> Any:
    """`mask` itself, unless each query sees one unbroken run of keys. Finding out waits for the device."""
    batch, queries = tokens.shape[:2]
    if not (_is_dense(mask) and mask.shape[:3] in ((batch, 1, queries), (1, 1, queries)) and masks.may_wait_for(mask)):
        return mask
    seen = mask if mask.dtype == torch.bool else mask == 0
    lo, count = seen.view(torch.uint8).argmax(3), seen.sum(3)
    fits = lo + count == (seen.shape[3] - seen.flip(3).view(torch.uint8).argmax(3)) * (count > 0)
    if mask.dtype != torch.bool:  # an additive mask must hold no bias, and spreads a query that sees nothing evenly
        fits &= ((count > 0) | keyless) & (seen | (mask <= torch.finfo(mask.dtype).min)).all(3)
    if not fits.all():
        return mask
    # Rows start 64 bytes apart, as `Layout.mask`'s do.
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
