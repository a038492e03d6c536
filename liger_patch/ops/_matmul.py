import torch
from torch import Tensor


def product_into(total: Tensor, a: Tensor, b: Tensor, keep: bool = False, scale: float = 1) -> Tensor:
    """`total = scale * a @ b`, or `+=` with `keep`, without rounding the product to the dtype of its factors."""
    if a.dtype == total.dtype:
        return total.addmm_(a, b, beta=int(keep), alpha=scale)
    if a.is_cuda and total.dtype == torch.float32:
        return torch.addmm(total, a, b, out_dtype=total.dtype, beta=int(keep), alpha=scale, out=total)
    return total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=int(keep), alpha=scale)
