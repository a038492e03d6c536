from typing import Any

import torch
from torch import Tensor

from liger_patch import kernels
from liger_patch.ops import _checks as check
from liger_patch.ops._dispatch import WIDEST_ROW, define, first_order_only, fusable, present, select


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    """Rotate the first R columns of q `[B,Hq,S,D]` and k `[B,Hkv,S,D]`, by cos and sin `[1 or B,S,R]`.

    Column i pairs with i + R/2, or with its neighbour if `interleaved`. Either way `cos[..., i]` belongs to column i.
    """
    traits = _checked(q, k, cos, sin)
    return select("rope", traits, q=q, k=k, cos=cos, sin=sin)(q, k, cos, sin, bool(interleaved))


def rope_keeping_dtypes(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`rope`, cast back to the dtypes of q and k. The kernel does that as it stores them."""
    if fusable(("rope",), q, k, cos, sin) and not _checked(q, k, cos, sin):
        return _Rope.apply(q, k, cos, sin, False, False)
    turned_q, turned_k = rope(q, k, cos, sin)
    return turned_q.to(q.dtype), turned_k.to(k.dtype)


def _checked(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[str, ...]:
    """The traits of the call."""
    check.tensor("rope", "q", q, ("batch", "heads", "length", "head size"))
    batch, _, length, size = q.shape
    check.tensor("rope", "k", k, (batch, "heads", length, size))
    check.tensor("rope", "cos", cos, ("1 or batch", length, "rotary size"))
    check.tensor("rope", "sin", sin, cos.shape, (cos.dtype,))
    if cos.shape[0] != 1 and cos.shape[0] != batch:
        raise ValueError(f"rope: cos has batch {cos.shape[0]}; expected 1 or {batch}")
    check_rotary_size("rope", "cos", cos.shape[2], size)
    trained = torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad)
    return present(huge_row=size > WIDEST_ROW, trained_angles=trained)


def check_rotary_size(op: str, name: str, rotary: int, size: int) -> None:
    if rotary % 2 or not 0 < rotary <= size:
        raise ValueError(f"{op}: {name} has {rotary} columns; expected an even number from 2 to the head size, {size}")


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, promotes: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        ctx.set_materialize_grads(False)
        ctx.dtypes, ctx.interleaved = (q.dtype, k.dtype), interleaved
        q_dtype, k_dtype = (torch.float32 if promotes and x.dtype != cos.dtype else x.dtype for x in (q, k))
        outputs = kernels.rope.rotate(q, k, cos, sin, q_dtype, k_dtype, interleaved, False)
        for output, needed in zip(outputs, ctx.needs_input_grad, strict=False):
            if not needed and not torch.compiler.is_compiling():
                ctx.mark_non_differentiable(output)
        return outputs

    @staticmethod
    def backward(ctx: Any, dq: Tensor | None, dk: Tensor | None) -> tuple[Tensor | None, ...]:
        first_order_only("rope")
        if (given := dk if dq is None else dq) is None:
            return None, None, None, None, None, None
        # An output that went unused must leave its input's gradient None, so it takes part with no heads.
        of_q, of_k = (given[:, :0] if each is None else each for each in (dq, dk))
        (cos, sin), (q_dtype, k_dtype) = ctx.saved_tensors, ctx.dtypes
        q_gradient, k_gradient = kernels.rope.rotate(of_q, of_k, cos, sin, q_dtype, k_dtype, ctx.interleaved, True)
        return None if dq is None else q_gradient, None if dk is None else k_gradient, None, None, None, None


define("rope", lambda *args: _Rope.apply(*args, True))
