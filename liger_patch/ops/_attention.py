import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch import kernels, registry
from liger_patch.ops import _checks as check
from liger_patch.ops import _sdpa
from liger_patch.ops._dispatch import autocast_dtype, define, first_order_only, present, select
from liger_patch.registry import Implementation

LARGEST_HEAD = 512
# The kernels count positions and heads in 32 bits, and add up to two such counts.
LARGEST_COUNT = 10**9


def largest_head(dtype: torch.dtype) -> int:
    """In fp32, the smallest tiles of the widest heads would not fit in most GPUs' shared memory."""
    return LARGEST_HEAD // 2 if dtype == torch.float32 else LARGEST_HEAD


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    padding_mask: Tensor | None = None,
    document_ids: Tensor | None = None,
    key_ranges: Tensor | None = None,
) -> Tensor:
    """Attention of q `[B,Hq,Q,D]` over k and v `[B,Hkv,K,D]`. The last query sits at the last key.

    A query sees the keys that every given restriction allows, and gives zeros if there is none:
    `window`, fewer than this many positions away; `padding_mask` `[B,K]`, nonzero; `document_ids` `[B,K]`, in the same
    run of equal ids; `key_ranges` `[B,Q,2]`, from the first number up to but not including the second.
    `sinks` `[Hq]` are logits that take part in the softmax and carry no value.
    """
    q, k, v, scale, softcap = checked_operands("attention", q, k, v, scale, window, softcap, sinks)
    (batch, heads, queries, size), keys = q.shape, k.shape[2]
    if key_ranges is not None:
        check.tensor("attention", "key_ranges", key_ranges, (batch, queries, 2), check.INTEGERS)
    if padding_mask is not None:
        check.tensor("attention", "padding_mask", padding_mask, (batch, keys), (torch.bool, *check.INTEGERS))
    if document_ids is not None:
        check.tensor("attention", "document_ids", document_ids, (batch, keys), check.INTEGERS)
        if queries > keys:
            raise ValueError(f"attention: document_ids cover {keys} keys, too few to place {queries} queries")
    window = None if window is not None and window >= max(queries, keys) else window
    ranged = key_ranges is not None or document_ids is not None or padding_mask is not None
    shapes = {"not_causal": not causal, "unequal_lengths": queries != keys, "huge_head": size > largest_head(q.dtype)}
    shapes["huge_count"] = queries + keys > LARGEST_COUNT or batch * heads > LARGEST_COUNT
    traits = present(**shapes, window=window, softcap=softcap, sinks=sinks, key_ranges=ranged, key_mask=padding_mask)
    masks = {"padding_mask": padding_mask, "document_ids": document_ids, "key_ranges": key_ranges}
    run = select("attention", traits, q=q, k=k, v=v, sinks=sinks, **masks)
    key_mask = None if padding_mask is None else _within_reach(padding_mask.bool())
    key_ranges = _narrowed(key_ranges, document_ids, key_mask, queries, keys) if ranged and keys else None
    return run(q, k, v, scale, bool(causal), window, softcap, sinks, key_ranges, key_mask)


def checked_operands(
    op: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, float, float | None]:
    """q, k and v as autocast would cast them, the scale and the softcap."""
    check.tensor(op, "q", q, ("batch", "heads", "queries", "head size"))
    check.tensor(op, "k", k, (q.shape[0], "heads", "keys", q.shape[3]))
    check.tensor(op, "v", v, k.shape)
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ValueError(
            f"{op}: {q.shape[1]} query heads cannot be grouped over {k.shape[1]} key heads; expected a multiple"
        )
    if not q.dtype == k.dtype == v.dtype == autocast_dtype(q):
        q, k, v = (x.to(autocast_dtype(x)) for x in (q, k, v))
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"{op}: q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; expected one dtype, or autocast")
    if sinks is not None:
        check.tensor(op, "sinks", sinks, q.shape[1:2])
    check.optional_integer(op, "window", window, least=1)
    scale = check.optional_positive(op, "scale", scale) or 1 / math.sqrt(max(q.shape[3], 1))
    return q, k, v, scale, check.optional_positive(op, "softcap", softcap)


def _within_reach(mask: Tensor) -> Tensor:
    """The kernels step along a mask in 32 bits, so one that is spread wider is copied."""
    return mask if mask.shape[1] * mask.stride(1) < 2**31 else mask.contiguous()


def _narrowed(
    ranges: Tensor | None, document_ids: Tensor | None, key_mask: Tensor | None, queries: int, keys: int
) -> Tensor:
    """`ranges`, cut down to each query's document and to the span of real keys, so that tiles can be skipped."""
    bounds, dtype = [], torch.int32 if keys <= LARGEST_COUNT else torch.int64
    if document_ids is not None:
        runs = F.pad((document_ids[:, 1:] != document_ids[:, :-1]).cumsum(1), (1, 0))
        own = runs[:, keys - queries :].contiguous()
        bounds.append((torch.searchsorted(runs, own), torch.searchsorted(runs, own, right=True)))
    if key_mask is not None:
        real = key_mask.to(torch.uint8)
        bounds.append((real.argmax(1, keepdim=True), keys - real.flip(1).argmax(1, keepdim=True)))
    if not bounds:
        assert ranges is not None
        return _within_reach(ranges if ranges.dtype == torch.int32 else ranges.clamp(0, keys).to(dtype))
    lo, hi = bounds.pop() if ranges is None else ranges.unbind(2)
    for first, end in bounds:
        lo, hi = torch.maximum(lo, first), torch.minimum(hi, end)
    return torch.stack([lo, hi], 2).clamp(0, keys).to(dtype).expand(-1, queries, -1)


def sinks_gradient(sinks: Tensor, statistics: Tensor) -> Tensor:
    """From what the backward pass returns. Not public."""
    weights = torch.exp2(sinks.float()[:, None] * math.log2(math.e) - statistics[:, :, 0])
    return -(weights * statistics[:, :, 1]).sum((0, 2)).to(sinks.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        causal: bool,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None,
        key_ranges: Tensor | None,
        key_mask: Tensor | None,
    ) -> Tensor:
        ctx.settings = scale, causal, window, softcap
        out, lse = kernels.attention.forward(q, k, v, sinks, key_ranges, key_mask, scale, causal, window, softcap)
        ctx.save_for_backward(sinks, out, lse, q, k, v, key_ranges, key_mask)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("attention")
        sinks, *saved = ctx.saved_tensors
        dq, dk, dv, statistics = kernels.attention.backward(dout, *saved, *ctx.settings)
        dsinks = sinks_gradient(sinks, statistics) if ctx.needs_input_grad[7] else None
        return dq, dk, dv, None, None, None, None, dsinks, None, None


_MASKS = ("not_causal", "unequal_lengths", "window", "key_ranges", "key_mask")
define("attention", lambda *args: _Attention.apply(*args), (*_MASKS, "softcap", "sinks"))
registry.register(
    Implementation("attention", "torch_sdpa", _sdpa.attention, priority=10, handles=(*_MASKS, "huge_head"))
)
