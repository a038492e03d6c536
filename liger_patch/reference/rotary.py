import math

import torch
from torch import Tensor

from liger_patch.reference.precision import widened

BAD_POSITION, BAD_SLOT = 1, 2  # the bits of `errors`
Scale = Tensor | float


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return _rotate(q, cos, sin, interleaved), _rotate(k, cos, sin, interleaved)


def rope_cached(
    q: Tensor,
    k: Tensor,
    q_out: Tensor,
    k_out: Tensor,
    positions: Tensor,
    offsets: Tensor | None,
    table: Tensor,
    interleaved: bool,
    v: Tensor | None,
    k_cache: Tensor | None,
    v_cache: Tensor | None,
    slots: Tensor | None,
    k_scale: Scale,
    v_scale: Scale,
    errors: Tensor | None,
) -> None:
    """Tokens are `[T,heads,D]` and caches `[blocks,block_size,heads,D]`."""
    cos, sin, known = _look_up(table, positions if offsets is None else positions.long() + offsets, interleaved, errors)
    keys = _rotate(widened(k), cos, sin, interleaved)
    q_out.copy_(_rotate(widened(q), cos, sin, interleaved))
    k_out.copy_(keys)
    for values, cache, scale in ((keys, k_cache, k_scale), (v, v_cache, v_scale)):
        if values is not None and cache is not None and slots is not None:
            inside = slots < cache.shape[0] * cache.shape[1]
            if errors is not None:
                errors |= BAD_SLOT * (~inside).any()
            kept = known & inside & (slots >= 0)
            stored = _saturated(widened(values[kept]) / scale, cache.dtype)
            cache[slots[kept] // cache.shape[1], slots[kept] % cache.shape[1]] = stored


def mla_rope_fp8(
    parts: list[Tensor],
    outputs: list[Tensor],
    positions: Tensor,
    table: Tensor,
    interleaved: bool,
    q_scale: Scale,
    kv_scale: Scale,
    errors: Tensor | None,
    dependent_launch: bool,
) -> None:
    """`parts` and `outputs` are q_rope, k_rope, q_nope and k_nope, each `[T,heads,D]`."""
    cos, sin, _ = _look_up(table, positions, interleaved, errors)
    values = [_rotate(widened(x), cos, sin, interleaved) for x in parts[:2]] + [widened(x) for x in parts[2:]]
    for value, out, scale in zip(values, outputs, (q_scale, kv_scale) * 2, strict=True):
        out.copy_(_saturated(value * scale, out.dtype))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    if (width := cos.shape[-1]) < x.shape[-1]:
        return torch.cat([_rotate(x[..., :width], cos, sin, interleaved), x[..., width:]], -1)
    if interleaved:
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        first, second = x.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    return x * cos + turned * sin


def _look_up(
    table: Tensor, positions: Tensor, interleaved: bool, errors: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """cos and sin as `[T,1,R]`, NaN for a position that the table lacks, and which positions it has."""
    known = (positions >= 0) & (positions < len(table))
    if errors is not None:
        errors |= BAD_POSITION * (~known).any()
    rows = widened(table[positions.where(known, 0)]).where(known[:, None], math.nan)[:, None]
    cos, sin = (t.repeat_interleave(2, -1) if interleaved else t.repeat(1, 1, 2) for t in rows.chunk(2, -1))
    return cos, sin, known


def _saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x.clamp(-448, 448) if dtype == torch.float8_e4m3fn else x).to(dtype)
