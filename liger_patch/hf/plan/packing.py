"""Saying so when packed documents will see each other, as they do in the stock model."""

import sys
from typing import Any

from liger_patch.hf.plan.padding import builds_cache
from liger_patch.hf.read.attention import loaded_with_flash
from liger_patch.hf.read.inputs import cache_of, restarts
from liger_patch.log import warn_once

MASK_OR_CACHE = "to keep them apart, pass use_cache=False and no attention_mask"
NO_PACKING = "this model cannot keep them apart, so give each a row of its own"


def warn(remedy: str) -> None:
    warn_once(
        f"position_ids restart within a row, but the documents will see each other, as in the stock model; {remedy}"
    )


def check(decoder: Any, arguments: dict[str, Any]) -> None:
    """For a call whose positions are not on the host. It waits for the device only if a restart would matter."""
    positions, mask = arguments.get("position_ids"), arguments.get("attention_mask")
    if positions is None:
        return
    recurrent = any("linear_attn" in layer._modules for layer in decoder.layers)
    if recurrent and not ("fla" in sys.modules and arguments.get("cu_seq_lens_q") is not None):
        remedy = NO_PACKING
    elif loaded_with_flash(decoder.config):
        return  # `flash` sees to those
    elif (
        "text" if positions.dim() == 2 else "axes" if len(positions) == 4 else None
    ) not in decoder._liger_mask_positions:
        remedy = NO_PACKING
    elif mask is not None or cache_of(arguments) is not None or builds_cache(decoder, arguments):
        remedy = MASK_OR_CACHE
    else:
        return
    if restarts(positions, mask):
        warn(remedy)
