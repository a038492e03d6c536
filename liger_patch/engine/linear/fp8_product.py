"""The product of two matrices in FP8: torch's on a GPU, and on a CPU the same under the GPU's conditions."""

import torch
from torch import Tensor

from liger_patch.reference import fp8


def product(a: fp8.Factor, b: fp8.Factor, dtype: torch.dtype, fast: bool = False) -> Tensor:
    """`a @ b.T`. With `fast`, Hopper's tensor cores keep the whole sum, in fewer bits than fp32 has."""
    (left, left_scales), (right, right_scales) = a, b
    by_row = left_scales.dim() == 2
    # With scales by row, bf16 is the one output that every GPU has.
    out = left.new_empty(left.shape[0], right.shape[0], dtype=torch.bfloat16 if by_row else dtype)
    multiply = torch._scaled_mm if left.is_cuda else emulated
    right_scales = right_scales.view(1, -1) if by_row else right_scales
    multiply(left, right.t(), left_scales, right_scales, out_dtype=out.dtype, use_fast_accum=fast, out=out)
    return out if out.dtype == dtype else out.to(dtype)


def emulated(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    *,
    out_dtype: torch.dtype,
    use_fast_accum: bool,
    out: Tensor,
) -> Tensor:
    """`torch._scaled_mm`, which refuses here whatever it would on sm_89 or sm_90. It sums in fp32."""
    whole = a_scales.numel() == b_scales.numel() == 1
    by_row = (a_scales.shape, b_scales.shape) == ((a.shape[0], 1), (1, b.shape[1]))
    conditions = {
        "factors in e4m3": a.dtype == b.dtype == fp8.E4M3,
        "row-major times column-major": a.is_contiguous() and b.t().is_contiguous() and out.is_contiguous(),
        "sizes in multiples of 16": a.shape[1] % 16 == b.shape[1] % 16 == 0,
        "addresses in multiples of 16": not any(x.data_ptr() % 16 for x in (a, b, a_scales, b_scales, out)),
        "contiguous fp32 scales": all(x.dtype == torch.float32 and x.is_contiguous() for x in (a_scales, b_scales)),
        "one scale a factor, or one a row with a bf16 output": whole or (by_row and out_dtype == torch.bfloat16),
    }
    if unmet := [name for name, met in conditions.items() if not met]:
        raise RuntimeError(f"an FP8 product takes {', and '.join(unmet)}")
    return out.copy_(fp8.product((a, a_scales), (b.t(), b_scales)))
