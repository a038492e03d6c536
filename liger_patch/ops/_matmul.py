"""Matrix products into a given tensor, which may be wider than the factors. Not public."""

import threading

import torch
from torch import Tensor

from liger_patch import hardware

_fp16_setting = threading.Lock()


def product_into(total: Tensor, a: Tensor, b: Tensor, keep: bool = False, scale: float = 1) -> Tensor:
    """`total = scale * a @ b`, or `+=` with `keep`, without rounding the product to the dtype of its factors."""
    if a.dtype == total.dtype:
        return total.addmm_(a, b, beta=int(keep), alpha=scale)
    if total.dtype != torch.float32 or not has_wide_product(a):
        return total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=int(keep), alpha=scale)
    if a.dtype == torch.bfloat16:
        return torch.addmm(total, a, b, out_dtype=torch.float32, beta=int(keep), alpha=scale, out=total)
    # torch refuses this product under `allow_fp16_accumulation`. Sums in fp16 would overflow and factors in fp32 would
    # leave the tensor cores, so the setting is lifted for one launch. It is the whole process's, hence the lock.
    with _fp16_setting:
        lifted = torch._C._get_cublas_allow_fp16_accumulation()
        try:
            if lifted:
                torch._C._set_cublas_allow_fp16_accumulation(False)
            return torch.addmm(total, a, b, out_dtype=torch.float32, beta=int(keep), alpha=scale, out=total)
        finally:
            if lifted:
                torch._C._set_cublas_allow_fp16_accumulation(True)


def has_wide_product(a: Tensor) -> bool:
    """Whether torch can multiply matrices like `a` into fp32 without a copy of them in fp32."""
    if not a.is_cuda or a.element_size() != 2:
        return False
    gpu = hardware.of(a.device)
    if gpu.vendor == "amd":
        return torch._C._get_blas_preferred_backend() != torch._C._BlasBackend.Ck
    return gpu.arch >= 80 or a.dtype == torch.float16
