"""cuDNN's attention, for the long causal rows on which it is faster than ours.

It plans each new shape for about 0.1 s, so it takes only lengths that are likely to come again, or that repay a plan at
once. Its backward pass adds with atomics. Both passes use our kernels' layouts, so either can follow the other.
"""

import math
from typing import Any

import torch
from torch import Tensor

from liger_patch import hardware
from liger_patch.kernels.math import LOG2E

# By head size. On an H200 both passes together are 8 to 20% faster from here on.
LEAST_ROUND_LENGTHS = {64: 16384, 128: 8192}
ROUND = 1024
MOST_ELEMENTS = 2**29  # of the queries, which is the largest case that is tested
REPAYS_A_PLAN = 3  # times such a length, over a model's layers


def suits(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """For plain causal attention over whole rows."""
    length, least, gpu = q.shape[2], LEAST_ROUND_LENGTHS.get(q.shape[3], math.inf), hardware.of(q.device)
    if length < least * (REPAYS_A_PLAN if length % ROUND else 1) or (gpu.vendor, gpu.arch) != ("nvidia", 90):
        return False
    return (
        q.is_cuda
        and q.numel() <= MOST_ELEMENTS
        and not torch.are_deterministic_algorithms_enabled()
        and not torch.cuda.is_current_stream_capturing()
        and torch.backends.cuda.can_use_cudnn_attention(torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, True, True))
    )


def forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The output with its tokens outermost, and each query's base-2 log-sum-exp."""
    out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True, scale=scale)
    return out.transpose(1, 2).contiguous().transpose(1, 2), lse.reshape(q.shape[:3]).contiguous() * LOG2E.value


def backward(dout: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *, scale: float) -> Any:
    """dq, dk and dv."""
    no_dropout, length = q.new_empty((), dtype=torch.int64), q.shape[2]
    saved = out, lse[..., None] / LOG2E.value, no_dropout, no_dropout
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        dout, q, k, v, *saved, None, None, None, length, length, 0.0, True, scale=scale
    )
