"""Attention for one new token over a cache. No gradients, and no wait for the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from liger_patch import kernels, registry
from liger_patch.ops import _checks as check
from liger_patch.ops import _sdpa
from liger_patch.ops._attention import LARGEST_COUNT, LARGEST_HEAD, checked_operands, largest_head
from liger_patch.ops._dispatch import define, present, select
from liger_patch.registry import Implementation


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    lengths: Tensor | None = None,
    starts: Tensor | None = None,
    position: Tensor | int | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    splits: int | None = None,
) -> Tensor:
    """Attention of q `[B,Hq,1,D]` over the buffers k and v `[B,Hkv,K,D]`.

    Row b sees the keys from `starts[b]` up to but not including `lengths[b]`. The query sits at the last of them, or
    at `position`, and sees nothing later. `splits` is how many programs share a head; by default they fill the GPU.
    """
    return _decode("decode_attention", q, k, v, lengths, starts, position, scale, window, softcap, sinks, splits)


def decode_attention_partials(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    lengths: Tensor | None = None,
    starts: Tensor | None = None,
    position: Tensor | int | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    splits: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The first half of `decode_attention`: each split's fp32 output `[B,Hq,splits,D]` and log-sum-exp `[B,Hq,splits]`.

    An empty split gives zeros and -inf. The sinks are counted in the first split alone.
    """
    op = "decode_attention_partials"
    return _decode(op, q, k, v, lengths, starts, position, scale, window, softcap, sinks, splits)


def merge_attention(outputs: Tensor, lse: Tensor) -> Tensor:
    """Attention over the union of disjoint sets of keys, `[B,H,1,D]`, from each set's output and log-sum-exp."""
    op, wide = "merge_attention", (torch.float32, torch.float64)
    check.tensor(op, "outputs", outputs, ("batch", "heads", "splits", "head size"), wide)
    check.tensor(op, "lse", lse, outputs.shape[:3], (outputs.dtype,))
    check.no_gradient(op, outputs=outputs, lse=lse)
    batch, heads, splits, size = outputs.shape
    traits = present(huge_head=size > LARGEST_HEAD, huge_count=batch * heads > LARGEST_COUNT or splits > LARGEST_COUNT)
    return select(op, traits, outputs=outputs, lse=lse)(outputs, lse)


def _decode(
    op: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    starts: Tensor | None,
    position: Tensor | int | None,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    splits: int | None,
) -> Any:
    q, k, v, scale, softcap = checked_operands(op, q, k, v, scale, window, softcap, sinks)
    (batch, heads, queries, size), keys = q.shape, k.shape[2]
    if queries != 1:
        raise ValueError(f"{op}: q holds {queries} queries; expected 1")
    check.no_gradient(op, q=q, k=k, v=v, sinks=sinks)
    check.optional_integer(op, "splits", splits, least=1)
    per_row = {"lengths": lengths, "starts": starts, "position": position if isinstance(position, Tensor) else None}
    for name, values in per_row.items():
        if values is not None:
            check.tensor(op, name, values, (batch,), check.INTEGERS)
    if position is not None and not isinstance(position, Tensor):
        check.integer(op, "position", position)
        if not 0 <= position < keys:
            raise check.OutOfRange(f"{op}: position is {position}; expected 0 to {keys - 1}")
    ranged = lengths is not None or starts is not None or position is not None
    window = None if window is not None and window >= 2**63 else window  # no int64 position is that far from a key
    huge_count = keys + 64 * (splits or 1) > LARGEST_COUNT or batch * heads * (splits or 1) > LARGEST_COUNT
    shapes = {"huge_head": size > largest_head(q.dtype), "huge_count": huge_count}
    traits = present(window=window, softcap=softcap, sinks=sinks, key_ranges=ranged, **shapes)
    run = select(op, traits, q=q, k=k, v=v, sinks=sinks, **per_row)
    return run(q, k, v, scale, starts, lengths, position, window, softcap, sinks, splits)


def _on_kernel(launcher: str) -> Callable[..., Any]:
    def run(q: Tensor, k: Tensor, v: Tensor, scale: float, *rest: Any) -> Any:
        starts, lengths, position, window, softcap, sinks, splits = rest
        positions = (position, None) if isinstance(position, Tensor) else (None, position)
        arguments = (q, k, v, splits, sinks, starts, lengths, *positions, scale, window, softcap)
        return getattr(kernels.attention, launcher)(*arguments)

    return run


_TRAITS = ("window", "softcap", "sinks", "key_ranges")
define("decode_attention", _on_kernel("attend_one"), _TRAITS)
_ON_SDPA = ("window", "key_ranges", "huge_head")
registry.register(
    Implementation("decode_attention", "torch_sdpa", _sdpa.decode_attention, priority=10, handles=_ON_SDPA)
)
define("decode_attention_partials", _on_kernel("partials"), _TRAITS)
define("merge_attention", lambda *args: kernels.attention.merge(*args))
