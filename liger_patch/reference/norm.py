import torch
from torch import Tensor

from liger_patch.reference.precision import widened


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float = 0.0, cast_first: bool = True) -> Tensor:
    wide = widened(x)
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if weight is None:
        return normed.to(x.dtype)
    if cast_first:
        return (weight + offset if offset else weight) * normed.to(x.dtype)
    return (normed * (widened(weight) + offset)).to(x.dtype)
