import math

import torch
from torch import Tensor

from liger_patch.reference.precision import widened


def visible_keys(
    q: Tensor, k: Tensor, causal: bool, window: int | None, key_ranges: Tensor | None, key_mask: Tensor | None
) -> Tensor:
    """Bool `[1 or B,1,Q,K]`: which keys each query sees. The last query sits at the last key."""
    keys = torch.arange(k.shape[2], device=q.device)
    own = torch.arange(k.shape[2] - q.shape[2], k.shape[2], device=q.device)[None, None, :, None]
    visible = keys <= own if causal else q.new_ones(1, 1, q.shape[2], k.shape[2], dtype=torch.bool)
    if window is not None:
        visible = visible & ((own - keys).abs() < window)
    if key_ranges is not None:
        visible = visible & (keys >= key_ranges[:, None, :, :1]) & (keys < key_ranges[:, None, :, 1:])
    if key_mask is not None:
        visible = visible & key_mask[:, None, None, :]
    return visible


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_ranges: Tensor | None = None,
    key_mask: Tensor | None = None,
) -> Tensor:
    visible = visible_keys(q, k, causal, window, key_ranges, key_mask)
    return _attend(_scores(q, k, scale, softcap), visible, sinks, v)


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    starts: Tensor | None = None,
    lengths: Tensor | None = None,
    position: Tensor | int | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    splits: int | None = None,
) -> Tensor:
    first, end = (bound[:, None, None, None] for bound in decode_range(k, starts, lengths, position, window))
    keys = torch.arange(k.shape[2], device=q.device)
    visible = (keys >= first) & (keys < end)
    # What lies outside a row's keys may be fresh memory, and a weight of zero does not cancel a NaN.
    return _attend(_scores(q, k, scale, softcap), visible, sinks, v.where(visible.mT, 0))


def decode_attention_partials(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    starts: Tensor | None = None,
    lengths: Tensor | None = None,
    position: Tensor | int | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    splits: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row's visible keys are cut into `splits` runs of one length, a multiple of 64. Sinks join the first."""
    splits = splits or 1
    first, end = (bound[:, None, None, None] for bound in decode_range(k, starts, lengths, position, window))
    run = 64 * (-((first - end) // (64 * splits))).clamp(min=1)
    keys, split = torch.arange(k.shape[2], device=q.device), torch.arange(splits, device=q.device)[:, None]
    visible = (keys < end) & ((keys - first) // run == split)
    scores = widened(_scores(q, k, scale, softcap)).masked_fill(~visible, -math.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse[..., 0] = torch.logaddexp(lse[..., 0], sinks.to(lse.dtype))
    v = v.where(visible.any(2, keepdim=True).mT, 0)
    return widened(_mix((scores - lse[..., None]).exp().where(visible, 0), v)), lse


def merge_attention(outputs: Tensor, lse: Tensor) -> Tensor:
    weighted = lse.softmax(-1)[..., None] * outputs
    return weighted.where(lse[..., None] != -math.inf, 0).sum(-2, keepdim=True)


def decode_range(
    k: Tensor, starts: Tensor | None, lengths: Tensor | None, position: Tensor | int | None, window: int | None
) -> tuple[Tensor, Tensor]:
    zeros = torch.zeros(k.shape[0], dtype=torch.int64, device=k.device)
    first = zeros if starts is None else starts.long().clamp(min=0)
    end = zeros + k.shape[2] if lengths is None else lengths.long().clamp(max=k.shape[2])
    after = end if position is None else zeros + position + 1
    return first if window is None else torch.maximum(first, after - window), torch.minimum(end, after)


def _scores(q: Tensor, k: Tensor, scale: float, softcap: float | None) -> Tensor:
    scores = _grouped_product(q, k, transposed=True) * scale
    return scores if softcap is None else torch.tanh(scores / softcap) * softcap


def _attend(scores: Tensor, visible: Tensor, sinks: Tensor | None, v: Tensor) -> Tensor:
    # A finite fill keeps a row with no key free of NaN; its output is zeroed afterwards.
    scores = widened(scores)
    scores = scores.where(visible, torch.finfo(scores.dtype).min)
    if sinks is not None:
        sinks = sinks.to(scores.dtype).clamp(min=torch.finfo(scores.dtype).min)
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return _mix(scores.softmax(-1)[..., : v.shape[2]], v).where(visible.any(-1, keepdim=True), 0)


def _mix(weights: Tensor, v: Tensor) -> Tensor:
    return _grouped_product(weights.to(v.dtype), v)


def _grouped_product(x: Tensor, shared: Tensor, transposed: bool = False) -> Tensor:
    """`x @ shared`, where a group of the heads of `x` shares each head of `shared`."""
    (batch, heads, rows, inner), groups = x.shape, shared.shape[1]
    if rows == 1:  # a cache is too large to repeat for one query
        x = x.reshape(batch, groups, heads // groups, inner)
    elif heads != groups:
        shared = shared.repeat_interleave(heads // groups, 1)
    product = x @ (shared.mT if transposed else shared)
    return product.view(batch, heads, rows, product.shape[3])
