import math

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch.reference.precision import widened


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def geglu(gate: Tensor, up: Tensor, approximate: str = "tanh") -> Tensor:
    return F.gelu(gate, approximate=approximate) * up


def softplus(x: Tensor) -> Tensor:
    return F.softplus(x, threshold=20)


def softplus2(x: Tensor) -> Tensor:
    return F.softplus(x, beta=math.log(2), threshold=15 * math.log(2))


def softplus_gate(a: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    return -widened(a_log).exp() * softplus(widened(a) + dt_bias)


def softmax(x: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    return torch.softmax(x, dim, dtype=dtype)


def sparsemax(x: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    if x.numel() == 0:
        return x.to(dtype or x.dtype, copy=True)
    z = widened(x).movedim(dim, -1)
    top = z.detach().amax(-1, keepdim=True)
    z = z - top.masked_fill(top == -math.inf, 0)
    ranked = z.detach().sort(-1, descending=True).values
    ranks = torch.arange(1, z.shape[-1] + 1, device=z.device)
    size = (1 + ranks * ranked > ranked.cumsum(-1)).sum(-1, keepdim=True).clamp(min=1)
    # Written as "not outside", so that a NaN spreads over its row as it does in softmax.
    support = ~((z < ranked.gather(-1, size - 1)) | (z == -math.inf))
    for _ in range(2):  # the second round takes out what the first lost to rounding
        z = z - (z.where(support, 0).sum(-1, keepdim=True) - 1) / support.sum(-1, keepdim=True).clamp(min=1)
    return z.where(support, 0).clamp(min=0).movedim(-1, dim).to(dtype or x.dtype).contiguous()
