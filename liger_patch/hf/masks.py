"""The compact mask: int32 `[B,1,Q,2]`, each query's range of keys; `[B,1,Q,0]` stands for plain causal attention.

It is a 4-D tensor because transformers hands those through untouched. The model's config is never switched to our
implementation, since other models may share it: the mask functions get a stand-in that names ours.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils, modeling_flash_attention_utils
from transformers.integrations import flash_attention, flex_attention, sdpa_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from liger_patch.hf.inspection import may_edit_the_mask, reaches_class_forward
from liger_patch.hf.layout import Layout
from liger_patch.hf.provenance import is_foreign
from liger_patch.log import warn_once

_FLASH, _FLEX = flash_attention.flash_attention_forward, flex_attention.flex_attention_forward
# Libraries for packing and for sequence parallelism replace these, inside an attention function that stays the same.
_FLASH_HELPERS = (
    "_flash_attention_forward", "_upad_input", "_get_unpad_data", "_is_packed_sequence", "_prepare_from_posids",
    "prepare_fa_kwargs_from_position_ids",
)  # fmt: skip
_MASK_HELPERS = (
    "causal_mask_function", "sliding_window_causal_mask_function", "sliding_window_overlay", "padding_mask_function",
    "packed_sequence_mask_function", "find_packed_sequence_indices", "remap_positions_for_packed_sequence", "and_masks",
    "sdpa_mask", "prepare_padding_mask", "_preprocess_mask_arguments", "_ignore_causal_mask_sdpa",
)  # fmt: skip
BUILDERS = ("create_causal_mask", "create_sliding_window_causal_mask")
CACHE_NAMES = ("past_key_values", "cache")  # before and after transformers renamed it
# Any other argument that is set shapes the mask in a way that ranges cannot describe.
_UNDERSTOOD = ("config", "inputs_embeds", "attention_mask", "position_ids", "is_first_iteration", *CACHE_NAMES)


def cache_of(call: dict[str, Any]) -> Any:
    return next((call[name] for name in CACHE_NAMES if call.get(name) is not None), None)


def loaded_with_flash(config: Any) -> bool:
    return "flash" in (config._attn_implementation or "")


def is_compact(mask: object) -> bool:
    return isinstance(mask, Tensor) and mask.dtype == torch.int32 and mask.dim() == 4 and mask.shape[3] in (0, 2)


def to_dense(mask: Tensor, keys: int) -> Tensor:
    key = torch.arange(keys, device=mask.device)
    if mask.shape[3] == 0:
        return key <= key[None, None, keys - mask.shape[2] :, None]
    return (key >= mask[..., :1]) & (key < mask[..., 1:])


def obstacle(decoder: Any, causal: bool = True) -> str | None:
    """Why the layers cannot be given compact masks, or `causal` ones, if they cannot. This runs at every call."""
    name = decoder.config._attn_implementation
    if not is_replaceable(ALL_ATTENTION_FUNCTIONS.get(name)):
        return f"the implementation {name!r} is not one of transformers' plain ones, or calls replaced code"
    if not _has_own_masks(name):
        return "transformers' mask functions have been replaced"
    for layer in decoder.layers:
        attention: Any = getattr(layer, "self_attn", None)
        if attention is None and (hasattr(layer, "linear_attn") or hasattr(layer, "cross_attn")):
            continue  # these have masks of their own
        if not getattr(attention, "_liger_compact", False) or not reaches_class_forward(attention):
            return "not every layer is patched, and they share one mask"
        if may_edit_the_mask(layer, decoder) or may_edit_the_mask(attention, decoder):
            return "a hook or a forward of your own in a layer may edit the mask"
        if causal and not getattr(attention, "is_causal", True):
            return "it is not causal"
    return None


def is_replaceable(function: Any) -> bool:
    """Whether it computes attention and nothing else; None is eager. Another may page a cache or talk to other GPUs."""
    if function is _FLASH or function is _FLEX:
        return _has_own_helpers(function is _FLASH)
    return function is None or (function is sdpa_attention_forward and _has_own_sdpa())


@torch.compiler.assume_constant_result
def _has_own_sdpa() -> bool:
    own = F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
    # The first may have been replaced before we imported it.
    return own and not (is_foreign(sdpa_attention_forward) or is_foreign(sdpa_attention.repeat_kv))


@torch.compiler.assume_constant_result
def _has_own_masks(implementation: str) -> bool:
    entry = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS.get(implementation)
    return not any(map(is_foreign, (entry, *map(vars(masking_utils).get, _MASK_HELPERS))))


@torch.compiler.assume_constant_result
def _has_own_helpers(flash: bool) -> bool:
    modules = (flash_attention, modeling_flash_attention_utils) if flash else (flex_attention,)
    names = _FLASH_HELPERS if flash else ("compile_friendly_flex_attention",)
    helpers = (getattr(module, name, None) for module in modules for name in names)
    return not any(map(is_foreign, (_FLASH if flash else _FLEX, *helpers)))


def build(builder: Callable[..., Any], **arguments: Any) -> Any:
    """Call one of transformers' mask builders so that it makes a compact mask where one will do."""
    config = arguments["config"]
    understood = all(name in _UNDERSTOOD or value is None for name, value in arguments.items())
    if isinstance(layout := arguments.get("attention_mask"), Layout):
        if not understood:
            raise RuntimeError(f"{builder.__name__} needs more than key ranges; patch with attention=False")
        if arguments.get("position_ids") is None and not loaded_with_flash(config):
            layout.starts = None  # GPT-OSS does not look for packed documents in every release
        return layout.mask(config.sliding_window if "sliding" in builder.__name__ else None)
    if not understood or not getattr(config, "is_causal", True):
        return builder(**arguments)
    positions, padding = arguments.get("position_ids"), arguments.get("attention_mask")
    cache = next((arguments[name] for name in CACHE_NAMES if name in arguments), None)
    # transformers looks for packed documents only where there is neither a mask nor a cache.
    packable = padding is None and cache is None
    if not packable and restarts(positions, padding):
        unpadded = padding is None or bool(padding.all())
        if loaded_with_flash(config) and unpadded and (cache is None or not cache.get_seq_length()):
            # The implementation that we replace keeps these documents apart, so we must too.
            arguments |= {name: None for name in ("attention_mask", *CACHE_NAMES) if name in arguments}
            packable = True
        else:
            warn_of_joined_documents()
    return builder(**arguments | {"config": _NamingOurs(config, positions if packable else None)})


def warn_of_joined_documents() -> None:
    warn_once(
        "position_ids restart within a row, but the documents will see each other, as in the stock model; "
        "to keep them apart, pass use_cache=False and no attention_mask"
    )


def restarts(positions: Tensor | None, padding: Any) -> bool:
    if positions is None or positions.shape[-1] < 2 or not may_wait_for(positions):
        return False
    jumps = positions.diff() != 1
    if padding is not None:
        if not isinstance(padding, Tensor) or padding.dim() != 2 or padding.shape[1] < positions.shape[-1]:
            return False
        real = padding[:, -positions.shape[-1] :].to(jumps.device, torch.bool)
        jumps = jumps & real[:, 1:] & real[:, :-1]
    return bool(jumps.any())


def may_wait_for(x: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


class _NamingOurs:
    """A config in all but its attention implementation. It also carries the positions that mark packed documents."""

    _attn_implementation = "liger"

    def __init__(self, config: Any, packed_positions: Tensor | None) -> None:
        self.config, self.packed_positions = config, packed_positions

    def __getattr__(self, name: str) -> Any:
        return getattr(self.config, name)

    def get_text_config(self, *_: Any, **__: Any) -> "_NamingOurs":
        return self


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
