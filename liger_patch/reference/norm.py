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


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dtype: torch.dtype | None = None
) -> Tensor:
    wide = widened(x)
    centred = wide - wide.mean(-1, keepdim=True)
    normed = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
    scaled = normed if weight is None else normed * widened(weight)
    return (scaled if bias is None else scaled + widened(bias)).to(dtype or x.dtype)
