"""Attention on torch's own kernels, for where ours cannot run. The references form every score, and these do not."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch import hardware
from liger_patch.reference.attend import decode_range, visible_keys


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, window: int | None, *rest: Any) -> Tensor:
    key_ranges, key_mask = rest[2:]
    masked = window is not None or key_ranges is not None or (causal and q.shape[2] != k.shape[2])
    grouped = bool(q.shape[1] != k.shape[1])
    if grouped and not _takes_groups(q, masked):
        k, v, grouped = *(x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)), False
    if not masked:
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=grouped)
    return _masked(q, k, v, visible_keys(q, k, causal, window, key_ranges, key_mask), scale, grouped)


def decode_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, *rest: Any) -> Tensor:
    """A group's query heads are given as the queries of one head, so the cache is not repeated for them."""
    starts, lengths, position, window = rest[:4]
    queries = q.reshape(q.shape[0], k.shape[1], -1, q.shape[3])
    if k.shape[2] == 0:
        return q.new_zeros(q.shape)
    if starts is None and lengths is None and position is None and window is None:
        return F.scaled_dot_product_attention(queries, k, v, scale=scale).reshape(q.shape)
    if starts is None or lengths is None or position is not None or window is not None:
        starts, lengths = decode_range(k, starts, lengths, position, window)
    keys = torch.arange(k.shape[2], device=k.device)
    visible = (keys >= starts[:, None, None, None]) & (keys < lengths[:, None, None, None])
    # What lies outside a row's keys may be fresh memory, and a mask does not cancel a NaN. A CPU can look at the result
    # without a wait, and so copies the cache only if it has to.
    if q.is_cpu and not torch.compiler.is_compiling():
        out = _masked(queries, k, v, visible, scale)
        if not out.isnan().any():
            return out.reshape(q.shape)
    return _masked(queries, k.where(visible.mT, 0), v.where(visible.mT, 0), visible, scale).reshape(q.shape)


def _masked(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float, grouped: bool = False) -> Tensor:
    if q.is_cpu:
        return F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=grouped)
    blind = ~visible.any(-1, keepdim=True)  # not every backend for GPUs gives zeros for a row with no key
    return F.scaled_dot_product_attention(q, k, v, visible | blind, scale=scale, enable_gqa=grouped) * ~blind


def _takes_groups(q: Tensor, masked: bool) -> bool:
    """On a GPU only flash attention does, and where that cannot run torch would form every score."""
    return q.is_cpu or (not masked and q.element_size() == 2 and q.shape[3] <= 256 and _has_flash(q.device))


@torch.compiler.assume_constant_result
def _has_flash(device: torch.device) -> bool:
    gpu = hardware.of(device)
    return gpu.vendor == "nvidia" and gpu.arch >= 80 and torch.backends.cuda.is_flash_attention_available()
