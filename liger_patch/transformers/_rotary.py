"""A stand-in for transformers' `apply_rotary_pos_emb`."""

from torch import Tensor

from liger_patch.ops.internal import rope_keeping_dtypes


def liger_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`ops.rope`, in the dtypes of q and k. cos and sin are `[S,R]`, `[1 or B,S,R]` or `[1 or B,1,S,R]`.

    With `rotary_dim`, that many columns turn, by the first `rotary_dim / 2` angles.
    """
    name = "liger_rotary_pos_emb"
    if position_ids is not None:
        raise ValueError(f"{name}: position_ids is not read; leave it out, and pass the cos and sin of those positions")
    if unsqueeze_dim != 1:
        raise ValueError(f"{name}: unsqueeze_dim is {unsqueeze_dim}; expected 1, with q and k as [B, heads, S, D]")
    cos, sin = (x[None] if x.dim() == 2 else x.squeeze(1) if x.dim() == 4 else x for x in (cos, sin))
    if rotary_dim is not None:
        most = min(q.shape[-1], 2 * cos.shape[-1])
        if rotary_dim % 2 or not 0 < rotary_dim <= most:
            raise ValueError(f"{name}: rotary_dim is {rotary_dim}; expected an even number from 2 to {most}")
        cos, sin = (x[..., : rotary_dim // 2].tile(2) for x in (cos, sin))
    return rope_keeping_dtypes(q, k, cos, sin)
