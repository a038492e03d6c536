import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    """`x` in fp32, unless it is fp64 already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
