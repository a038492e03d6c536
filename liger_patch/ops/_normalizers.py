from typing import Any

import torch
from torch import Tensor

from liger_patch import kernels
from liger_patch.ops import _checks as check
from liger_patch.ops._dispatch import autocasts_to_fp32, define, first_order_only, select


def softmax(x: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.softmax`, for any width."""
    return _normalize("softmax", x, dim, dtype)


def sparsemax(x: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None) -> Tensor:
    """The nearest probability vector to `x` along `dim`. A row that is all -inf gives zeros."""
    return _normalize("sparsemax", x, dim, dtype)


def _normalize(op: str, x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    check.rows(op, "x", x)
    check.integer(op, "dim", dim, -x.dim(), x.dim() - 1)
    dtype = dtype or (torch.float32 if autocasts_to_fp32(x) else x.dtype)
    check.one_of(op, "dtype", dtype, check.FLOATS)
    if dtype != torch.float32:  # torch casts before it computes; the kernels widen to fp32 as they load
        x = x.to(dtype)
    return select(op, x=x)(x, dim % x.dim(), dtype)


class _Normalize(torch.autograd.Function):
    """Both gradients follow from the output alone."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, dtype: torch.dtype, op: str) -> Tensor:
        y = getattr(kernels, op).forward(x, dim, dtype)
        ctx.save_for_backward(y)
        ctx.op, ctx.dim, ctx.dtype = op, dim, x.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only(ctx.op)
        return getattr(kernels, ctx.op).backward(dy, ctx.saved_tensors[0], ctx.dim, ctx.dtype), None, None, None


define("softmax", lambda *args: _Normalize.apply(*args, "softmax"))
define("sparsemax", lambda *args: _Normalize.apply(*args, "sparsemax"))
