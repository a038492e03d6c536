"""Models loaded with flash attention, which finds packed documents by rules of its own and not by the mask's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch.hf.plan.decisions import Fallback, logged
from liger_patch.hf.plan.packing import form_of
from liger_patch.hf.plan.padding import builds_cache
from liger_patch.hf.read.attention import loaded_with_flash
from liger_patch.hf.read.inputs import HostInputs, cache_of, is_matrix, may_wait_for, restarts, tokens_of

_LENGTHS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_COMPILED = (
    "liger_patch: compiled, this call would not keep apart the documents that flash attention does; "
    "pass one row with use_cache=False and no attention_mask, or patch with attention=False"
)


def of_call(decoder: Any, arguments: dict[str, Any], inputs: HostInputs | None) -> Fallback | None:
    reason = _difference(decoder, arguments, inputs) if loaded_with_flash(decoder.config) else None
    return logged(reason) if reason else None


def _difference(decoder: Any, arguments: dict[str, Any], inputs: HostInputs | None) -> str | None:
    """Why our mask may not keep apart the same documents. It starts one wherever a position does not rise by one."""
    positions, mask, lengths = (
        arguments.get("position_ids"),
        arguments.get("attention_mask"),
        arguments.get("cu_seq_lens_q"),
    )
    reach, compiling = bool(decoder._liger_mask_positions), torch.compiler.is_compiling()
    followed = isinstance(positions, Tensor) and form_of(positions) in decoder._liger_mask_positions
    if lengths is not None and not (followed and decoder._liger_any_shape):
        return "packed documents came as cu_seq_lens, without position_ids that the mask would follow"
    if not reach and not compiling:
        return "position_ids restart, and the mask does not follow them" if restarts(positions, mask) else None
    if positions is not None and positions.dim() == 3:  # Qwen-VL's first row of four is that of the text
        positions = positions[0] if len(positions) == 4 else None
    tokens = tokens_of(arguments)
    if positions is None or tokens is None or positions.shape[-1] < 2 or not (mask is None or is_matrix(mask)):
        return None
    if compiling:  # no value can choose the path, and flash attention itself would break the graph
        splits = reach and mask is None and cache_of(arguments) is None and not builds_cache(decoder, arguments)
        same = _finds_the_same(positions, len(tokens), arguments, splits)
        torch._assert_async(same if mask is None else same | ~mask.bool().all(), _COMPILED)
        return None
    if not may_wait_for(positions):
        return "position_ids cannot be read here, and flash attention may find documents in them"
    on_host = Tensor.cpu if inputs is None else inputs.on_host
    if mask is not None and not on_host(mask).all():
        return None
    if _finds_the_same(on_host(positions), len(tokens), arguments, splits=True):
        return None
    if len(tokens) > 1 and lengths is None:
        return "position_ids restart or skip in a batch of several rows, where flash attention keeps nothing apart"
    return "flash attention starts documents at other places than those where position_ids jump"


def _finds_the_same(positions: Tensor, rows: int, arguments: dict[str, Any], splits: bool) -> Tensor:
    """For a batch without padding. `splits` says whether our mask follows the positions at all."""
    ours = F.pad((positions.diff() != 1) & splits, (1, 0), value=True).repeat(rows // len(positions), 1)
    # By the positions alone it splits only a single row, at each of its lowest ones.
    same = (ours == (positions == positions.min())).all() if rows == 1 else ~ours[:, 1:].any()
    if (lengths := arguments.get("cu_seq_lens_q")) is None:
        return same
    ours = F.pad(ours.flatten(), (0, 1), value=True)
    edges = lengths.to(ours.device).long().clamp(0, len(ours) - 1)  # TRL repeats the last one
    given = (ours == torch.zeros_like(ours).index_fill(0, edges, True)).all()
    return given if all(arguments.get(name) is not None for name in _LENGTHS) else given & same
