"""The families' rotary embeddings: `ops.rope` under the signatures that they call it by."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from liger_patch import ops
from liger_patch.ops.internal import rope_keeping_dtypes


def _narrow(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """One angle for each pair of columns."""
    return ops.rope(q, k, torch.cat([cos, cos], -1), torch.cat([sin, sin], -1))


def _complex(q: Tensor, k: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    """`[B,S,H,D]`, whose neighbouring columns are one complex number."""
    cos, sin = torch.view_as_real(angles).repeat_interleave(2, -2).movedim(-1, 0).contiguous()
    turned_q, turned_k = ops.rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin, interleaved=True)
    return turned_q.transpose(1, 2).to(q.dtype), turned_k.transpose(1, 2).to(k.dtype)


def _single(x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Tensor:
    heads = x.transpose(1, unsqueeze_dim)
    return ops.rope(heads, heads.detach()[:, :0], cos, sin)[0].transpose(1, unsqueeze_dim)


# A kind -> the name of the function in the family's module, and ours.
KINDS: dict[str, tuple[str, Callable[..., Any]]] = {
    "halves": ("apply_rotary_pos_emb", ops.rope),
    "cast": ("apply_rotary_pos_emb", rope_keeping_dtypes),
    "narrow": ("apply_rotary_pos_emb", _narrow),
    "single": ("apply_rotary_pos_emb", _single),
    "complex": ("apply_rotary_emb", _complex),
}
