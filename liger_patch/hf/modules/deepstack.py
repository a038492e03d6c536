"""Qwen3-VL adds features of its tower to the image tokens after each of its first layers.

transformers indexes with a boolean mask, which waits for the device several times a layer. Here each token looks its
feature up, which also works wherever the token has gone when the padding was dropped.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch.hf.compat.provenance import is_foreign
from liger_patch.hf.plan.call import Call
from liger_patch.hf.read.inputs import is_matrix, tokens_of

MASK, _METHOD = "visual_pos_masks", "_deepstack_process"


class Places(NamedTuple):
    """Takes the place of the mask, which the decoder only hands on to its method."""

    ranks: Tensor  # of each token among the image tokens, from 1; or 0 for text
    call: Call


def members(stock: Any) -> dict[str, Any]:
    def add(self: Any, hidden_states: Tensor, visual_pos_masks: Any, visual_embeds: Tensor) -> Tensor:
        if not isinstance(visual_pos_masks, Places):
            return getattr(stock, _METHOD)(self, hidden_states, visual_pos_masks, visual_embeds)
        ranks, call = visual_pos_masks
        x = hidden_states if call.graphs is None else call.graphs.settled(hidden_states)
        return x + F.embedding(ranks.to(x.device), F.pad(visual_embeds.to(x), (0, 0, 1, 0)), padding_idx=0)

    return {_METHOD: add} if hasattr(stock, _METHOD) else {}


def with_places(stock: Any, decoder: Any, call: Call, arguments: dict[str, Any]) -> dict[str, Any]:
    """The decoder's arguments, with `Places` for their mask unless the method or the shapes are unusual."""
    mask, features, tokens = arguments.get(MASK), arguments.get("deepstack_visual_embeds"), tokens_of(arguments)
    if not (is_matrix(mask) and features and hasattr(stock, _METHOD) and isinstance(tokens, Tensor)):
        return arguments
    replaced = _METHOD in vars(decoder) or is_foreign(getattr(stock, _METHOD))
    if replaced or mask.dtype != torch.bool or mask.shape != tokens.shape[:2] or len({x.shape for x in features}) > 1:
        return arguments
    counts = mask.flatten().cumsum(0)
    torch._assert_async(counts[-1] == len(features[0]), "the image tokens and their features differ in number")
    return arguments | {MASK: Places(counts.view(mask.shape) * mask, call)}
