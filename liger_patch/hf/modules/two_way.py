"""Masks in which a query sees ahead of itself: Gemma's image blocks, and bidirectional attention.

Their rules differ by family and by release, so transformers' own builders run, on the host. In all of them a query sees
one run of keys around itself, whose two ends a bisection finds without forming the mask.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import masking_utils

from liger_patch.engine.batch import Batch
from liger_patch.hf.compat.configs import ConfigNaming
from liger_patch.hf.read.attention import loaded_with_flash
from liger_patch.hf.read.inputs import CACHE_NAMES

_BLOCKS = "block_sequence_ids"


class Deferred:
    """A multimodal model's call to its mask builder. The decoder makes it, once it knows how the batch is laid out."""

    def __init__(self, builder: Callable[..., Any], **arguments: Any) -> None:
        self.builder, self.arguments, self.padding = builder, arguments, arguments["attention_mask"]

    @cached_property
    def blocks(self) -> Any:
        """Which image each token is of, on the host. None if there is no image."""
        blocks = self.arguments.get(_BLOCKS)
        return blocks if blocks is not None and ((blocks := blocks.cpu()) >= 0).any() else None

    def dense(self) -> Any:
        return self.builder(**self.arguments)

    def on(self, batch: Batch) -> Any:
        """The decoder's `attention_mask`. Its own masks serve where they are causal."""
        if batch.shape[1] == 1 or (self.blocks is None and not batch.sees_ahead):
            return batch
        blocks = {_BLOCKS: self.arguments[_BLOCKS].cpu()} if _BLOCKS in self.arguments else {}
        return build(self.builder, batch, self.arguments | blocks)


def build(builder: Callable[..., Any], batch: Batch, arguments: dict[str, Any]) -> Any:
    """What `builder` makes, as compact masks: one, or one for each kind of layer."""
    (rows, length), config, starts = batch.shape, arguments["config"], batch.starts
    # Whether bidirectional documents stay apart is the builder's to say. Images are another matter: newer transformers
    # looks a packed token's image up by its position, and so finds that of the row's first document.
    asks = starts is not None and _BLOCKS not in arguments and not loaded_with_flash(config)
    on_host = {name: None for name in ("attention_mask", *CACHE_NAMES) if name in arguments} | {
        "config": ConfigNaming(config, "liger_ends"),
        "inputs_embeds": torch.empty(rows if asks or _BLOCKS in arguments else 1, length, 0, device="cpu"),
        "position_ids": torch.from_numpy(np.arange(length) - starts) if asks else None,
    }

    def compact(ends: Any) -> Any:
        lo, hi = ends
        if starts is not None and not asks:
            lo, hi = np.maximum(lo, starts), np.minimum(hi, batch.document_ends())
        return batch.mask_between(lo, hi)

    found = builder(**arguments | on_host)
    return {kind: compact(ends) for kind, ends in found.items()} if isinstance(found, dict) else compact(found)


def _ends(mask_function: Callable[..., Any], batch_size: int, q_length: int, **_: Any) -> tuple[Any, Any]:
    """An entry in transformers' mask interface that gives each query's first key and end, `[B,S]`."""
    row = torch.arange(batch_size, device="cpu")[:, None, None]
    query = torch.arange(q_length, device="cpu")[None, :, None]
    head, sides, room = row.new_zeros(()), row.new_tensor([-1, 1]), torch.cat([query, query.flip(1)], 2)
    reach = row.new_zeros(batch_size, q_length, 2)
    for bit in reversed(range((q_length - 1).bit_length())):
        further = torch.minimum(reach + 2**bit, room)
        reach = torch.where(mask_function(row, head, query, query + sides * further), further, reach)
    ends = (query + sides * reach).numpy()
    return ends[..., 0], ends[..., 1] + 1


masking_utils.AttentionMaskInterface.register("liger_ends", _ends)
