"""Saying so when packed documents will see each other, as they do in the stock model."""

import sys
from typing import Any

from torch import Tensor

from liger_patch.hf.plan import recurrence
from liger_patch.hf.plan.padding import builds_cache
from liger_patch.hf.read.attention import loaded_with_flash
from liger_patch.hf.read.inputs import cache_of, is_compact, is_matrix, may_wait_for, restarts
from liger_patch.log import warn_once

MASK_OR_CACHE = "to keep them apart, pass use_cache=False and no attention_mask"
NO_PACKING = (
    "give each a row of its own, or in Qwen's vision-language models give position_ids four rows: the text positions, "
    "then the three from get_rope_index"
)


def warn(remedy: str) -> None:
    warn_once(
        f"position_ids restart within a row, but the documents will see each other, as in the stock model; {remedy}"
    )


def check(decoder: Any, arguments: dict[str, Any], is_recurrent: bool, our_masks: bool) -> None:
    """For a call whose positions are not on the host. It waits for the device only if a restart would matter."""
    positions, mask = arguments.get("position_ids"), arguments.get("attention_mask")
    if positions is None:
        return
    _check_chunks(decoder, positions, mask)
    told = our_masks and decoder._liger_any_shape and (mask is None or is_matrix(mask))
    recurrent = is_recurrent and not told
    restarted = recurrence.RESTARTS.items()
    if recurrent and not all(library in sys.modules and arguments.get(name) is not None for library, name in restarted):
        remedy = NO_PACKING
    elif loaded_with_flash(decoder.config):
        return  # `flash` sees to those
    elif form_of(positions) not in decoder._liger_mask_positions:
        remedy = NO_PACKING
    elif mask is not None or cache_of(arguments) is not None or builds_cache(decoder, arguments):
        remedy = MASK_OR_CACHE
    else:
        return
    made = isinstance(mask, dict) or (isinstance(mask, Tensor) and mask.dim() == 4 and not decoder._liger_any_shape)
    if _are_seen_across(positions, mask) if made else restarts(positions, mask):
        warn(remedy)


def _check_chunks(decoder: Any, positions: Tensor, mask: Any) -> None:
    """Llama 4 cuts its chunks, and scales its queries, by the place in the row."""
    chunk = getattr(decoder.config, "attention_chunk_size", None)
    if chunk and positions.shape[-1] >= chunk and restarts(positions, mask):
        warn_once(f"position_ids restart within a row, but its chunks run on, as in the stock model; {NO_PACKING}")


def form_of(positions: Tensor) -> str | None:
    return "text" if positions.dim() == 2 else "axes" if len(positions) == 4 else None


def _are_seen_across(positions: Tensor, masks: Any) -> bool:
    """For the masks that a multimodal model has made. In them, padding does not see itself."""
    mask = next(iter(masks.values()), None) if isinstance(masks, dict) else masks
    if not isinstance(mask, Tensor) or is_compact(mask) or positions.dim() != 2 or positions.shape[1] < 2:
        return mask is None and restarts(positions, None)
    if mask.shape[2:] != (positions.shape[1],) * 2 or not may_wait_for(mask):
        return False
    own, before = (mask[:, 0].diagonal(offset, 1, 2).bool() ^ mask.is_floating_point() for offset in (0, -1))
    return bool(((positions.diff() != 1) & own[:, 1:] & before).any())
