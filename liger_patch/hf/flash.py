"""Models loaded with flash attention, which finds packed documents by rules of its own and not by the mask's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch.hf import masks, survey, whole_batch

_LENGTHS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_COMPILED = (
    "liger_patch: compiled, this call would not keep apart the documents that flash attention does; "
    "pass one row with use_cache=False and no attention_mask, or patch with attention=False"
)


def obstacle(decoder: Any, call: dict[str, Any], surveyed: survey.Survey | None) -> str | None:
    """Why our mask may not keep apart the same documents. It starts one wherever a position does not rise by one."""
    if not masks.loaded_with_flash(decoder.config):
        return None
    positions, mask, lengths = call.get("position_ids"), call.get("attention_mask"), call.get("cu_seq_lens_q")
    reach, compiling = decoder._liger_masks_by_position, torch.compiler.is_compiling()
    if lengths is not None and not (survey.is_matrix(positions) and decoder._liger_any_shape and reach):
        return "packed documents came as cu_seq_lens, without position_ids that the mask would follow"
    if not reach and not compiling:
        restarts = masks.restarts(positions, mask)
        return "position_ids restart, and this model's mask does not follow them" if restarts else None
    if positions is not None and positions.dim() == 3:  # Qwen-VL's first row of four is that of the text
        positions = positions[0] if len(positions) == 4 else None
    tokens = survey.tokens_of(call)
    if positions is None or tokens is None or positions.shape[-1] < 2 or not (mask is None or survey.is_matrix(mask)):
        return None
    if compiling:  # no value can choose the path, and flash attention itself would break the graph
        splits = reach and mask is None and masks.cache_of(call) is None and not whole_batch.builds_cache(decoder, call)
        same = _finds_the_same(positions, len(tokens), call, splits)
        torch._assert_async(same if mask is None else same | ~mask.bool().all(), _COMPILED)
        return None
    if not masks.may_wait_for(positions):
        return "position_ids cannot be read here, and flash attention may find documents in them"
    on_host = Tensor.cpu if surveyed is None else surveyed.on_host
    if mask is not None and not on_host(mask).all():
        return None
    if _finds_the_same(on_host(positions), len(tokens), call, splits=True):
        return None
    if len(tokens) > 1 and lengths is None:
        return "position_ids restart or skip in a batch of several rows, where flash attention keeps nothing apart"
    return "flash attention starts documents at other places than those where position_ids jump"


def _finds_the_same(positions: Tensor, rows: int, call: dict[str, Any], splits: bool) -> Tensor:
    """For a batch without padding. `splits` says whether our mask follows the positions at all."""
    ours = F.pad((positions.diff() != 1) & splits, (1, 0), value=True).repeat(rows // len(positions), 1)
    # By the positions alone it splits only a single row, at each of its lowest ones.
    same = (ours == (positions == positions.min())).all() if rows == 1 else ~ours[:, 1:].any()
    if (lengths := call.get("cu_seq_lens_q")) is None:
        return same
    ours = F.pad(ours.flatten(), (0, 1), value=True)
    edges = lengths.to(ours.device).long().clamp(0, len(ours) - 1)  # TRL repeats the last one
    given = (ours == torch.zeros_like(ours).index_fill(0, edges, True)).all()
    return given if all(call.get(name) is not None for name in _LENGTHS) else given & same
