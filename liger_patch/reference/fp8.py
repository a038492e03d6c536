"""A linear whose three products take FP8 factors, with the roundings of `kernels/fp8.py`."""

from typing import Any

import torch
from torch import Tensor

Factor = tuple[Tensor, Tensor]  # its values, and a scale for each row or one for all
E4M3 = torch.float8_e4m3fn
MULTIPLE = 16  # of every size in a product. Rows of zeros fill the tokens up to it.
LARGEST = 448.0
LEAST_SCALE = 2.0**-63


def rows(x: Tensor) -> Factor:
    """The values, and for each row the least power of two that brings it into range."""
    x = x.float()
    bits = (x.abs().amax(1, keepdim=True) * (1 / LARGEST)).view(torch.int32)
    scales = ((bits + 0x7FFFFF) & 0x7F800000).view(torch.float32).clamp(min=LEAST_SCALE)
    return (x / scales).to(E4M3), scales


def transposed(values: Tensor, scales: Tensor) -> Factor:
    """The result of `rows` under its largest scale, which changes only what then underflows."""
    scale = scales.amax(0)
    return (values.float() * (scales / scale)).to(E4M3).t(), scale


def product(a: Factor, b: Factor) -> Tensor:
    """`a @ b.T`, in fp32."""
    with torch.autocast(a[0].device.type, enabled=False):
        return (a[0].float() @ b[0].float().t()) * a[1].reshape(-1, 1) * b[1].reshape(1, -1)


class RoundedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(*(factors := (*rows(x), *rows(weight))))
        return product(factors[:2], factors[2:]).bfloat16().to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight, upstream = ctx.saved_tensors[:2], ctx.saved_tensors[2:], rows(dy)
        dx = product(upstream, transposed(*weight)).bfloat16()
        return dx, product(transposed(*upstream), transposed(*x)) if ctx.needs_input_grad[1] else None
