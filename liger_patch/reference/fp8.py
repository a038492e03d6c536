"""A linear whose three products take FP8 factors, with the roundings of `kernels/fp8.py`."""

from typing import Any

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0
LEAST_SCALE = 2.0**-63


def rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values, and for each row the least power of two that brings it into range."""
    x = x.float()
    bits = (x.abs().amax(1, keepdim=True) * (1 / LARGEST)).view(torch.int32)
    scales = ((bits + 0x7FFFFF) & 0x7F800000).view(torch.float32).clamp(min=LEAST_SCALE)
    return (x / scales).to(E4M3), scales


def transposed(values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The result of `rows` under its largest scale, which changes only what then underflows."""
    scale = scales.amax()
    return (values.float() * (scales / scale)).to(E4M3).t(), scale


def product(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> Tensor:
    """`a @ b.T`, in fp32."""
    with torch.autocast(a.device.type, enabled=False):
        return (a.float() @ b.float().t()) * a_scales.reshape(-1, 1) * b_scales.reshape(1, -1)


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(*(factors := (*rows(x), *rows(weight))))
        return product(*factors).bfloat16().to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight, upstream = ctx.saved_tensors[:2], ctx.saved_tensors[2:], rows(dy)
        dx = product(*upstream, *transposed(*weight)).bfloat16()
        return dx, product(*transposed(*upstream), *transposed(*x)) if ctx.needs_input_grad[1] else None
