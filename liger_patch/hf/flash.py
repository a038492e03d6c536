"""Models loaded with flash attention, which finds packed documents by rules of its own and not by the mask's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch.hf import masks, survey

_LENGTHS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def obstacle(decoder: Any, call: dict[str, Any]) -> str | None:
    """Why our mask may not keep apart the same documents. It starts one wherever a position does not rise by one."""
    if not masks.loaded_with_flash(decoder.config):
        return None
    positions, mask = call.get("position_ids"), call.get("attention_mask")
    reach = decoder._liger_masks_by_position
    if call.get("cu_seq_lens_q") is not None and not (
        survey.is_matrix(positions) and decoder._liger_any_shape and reach
    ):
        return "packed documents came as cu_seq_lens, without position_ids that the mask would follow"
    if not reach:
        restarts = masks.restarts(positions, mask)
        return "position_ids restart, and this model's mask does not follow them" if restarts else None
    if positions is not None and positions.dim() == 3:  # Qwen-VL's first row of four is that of the text
        positions = positions[0] if len(positions) == 4 else None
    tokens = call.get("input_ids") if call.get("inputs_embeds") is None else call["inputs_embeds"]
    if positions is None or tokens is None or positions.shape[-1] < 2 or not (mask is None or survey.is_matrix(mask)):
        return None
    if not masks.may_wait_for(positions):
        return "position_ids cannot be read here, and flash attention may find documents in them"
    if (mask is not None and not mask.all()) or _finds_the_same(positions.cpu(), len(tokens), call):
        return None
    if len(tokens) > 1 and call.get("cu_seq_lens_q") is None:
        return "position_ids restart or skip in a batch of several rows, where flash attention keeps nothing apart"
    return "flash attention starts documents at other places than those where position_ids jump"


def _finds_the_same(positions: Tensor, rows: int, call: dict[str, Any]) -> bool:
    jumps = positions.diff() != 1
    ours = F.pad(jumps, (1, 0), value=True)
    if (lengths := call.get("cu_seq_lens_q")) is not None:
        starts = ours.repeat(rows // len(ours), 1).flatten().nonzero().flatten()
        if lengths.tolist() != [*starts.tolist(), rows * ours.shape[1]]:
            return False
        if all(call.get(name) is not None for name in _LENGTHS):
            return True
    # By the positions alone it splits only a single row, at each of its lowest ones.
    return torch.equal(ours, positions == positions.min()) if rows == 1 else not jumps.any()
