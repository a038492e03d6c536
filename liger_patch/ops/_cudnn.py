"""cuDNN's plain causal attention, and the test for when it pays.

It is faster than ours, but plans for about 100 ms at each new shape. So a shape must first fill an unbroken run of
backward calls that is longer than one step of a model for which 100 ms matters.
"""

from typing import Any

import torch
from torch import Tensor

DTYPES = (torch.float16, torch.bfloat16)
STREAK = 64
LEAST_WORK = 2**32  # batch * heads * length^2 * head size; below it the time is the host's

_recurring: set[tuple[Any, ...]] = set()
_streak: tuple[Any, int] = (None, 0)


def recurs(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and _shape(q, k, v) in _recurring
        and torch.backends.cuda.cudnn_sdp_enabled()
        and not torch.are_deterministic_algorithms_enabled()  # its backward pass adds atomically
        and not (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16
    )


def count_backward(q: Tensor, k: Tensor, v: Tensor) -> None:
    global _streak
    if torch.compiler.is_compiling() or not q.is_cuda:
        return
    shape = _shape(q, k, v)
    _streak = shape, _streak[1] + 1 if _streak[0] == shape else 1
    if _streak[1] == STREAK and q.numel() * k.shape[2] >= LEAST_WORK and q.shape[3] in (64, 128):
        aligned = all(stride % 8 == 0 for x in (q, k, v) for stride in x.stride()[:3])
        dense = q.is_contiguous() or q.transpose(1, 2).is_contiguous()
        call = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, True, q.shape[1] != k.shape[1])
        if aligned and dense and torch.backends.cuda.can_use_cudnn_attention(call):
            _recurring.add(shape)


def _shape(q: Tensor, k: Tensor, v: Tensor) -> tuple[Any, ...]:
    return q.device, q.dtype, q.shape, k.shape, q.stride(), k.stride(), v.stride()


def forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True, scale=scale)
    return out, lse.view(q.shape[:3])


def backward(dout: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, ...]:
    # A plan is made for one layout, and its forward pass lays the output out like q.
    dout, out = (x if x.stride() == q.stride() else torch.empty_like(q).copy_(x) for x in (dout, out))
    seed = q.new_empty((), dtype=torch.int64)  # read only with dropout
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        dout, q, k, v, out, lse[..., None], seed, seed, None, None, None, q.shape[2], k.shape[2], 0.0, True, scale=scale
    )
