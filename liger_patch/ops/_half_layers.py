"""The two halves of a decoder layer, each from its norm up to its output projection, as one autograd node. Not public.

A node for each op leaves a small model waiting for Python, and leaves autograd to add up the gradients that meet at
each norm in five passes of their own. Here the matmuls accumulate them, and the norm's kernel adds the residual's.
The output projections stay outside: a checkpoint's replay skips a layer's last matmul only if that is torch's own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch import kernels, registry
from liger_patch.ops import attention, geglu, rms_norm, rope, swiglu
from liger_patch.ops._attention import LARGEST_HEAD
from liger_patch.ops._dispatch import first_order_only
from liger_patch.ops._glu import ACTIVATIONS
from liger_patch.ops._rms_norm import WIDEST_ROW


class Norm(NamedTuple):
    eps: float
    offset: float
    cast_first: bool


class Attention(NamedTuple):
    norms: Sequence[Norm]  # of the input, then those of q and k if they have one
    head_size: int
    scale: float
    softcap: float | None


def on_kernels(device: torch.device, dtype: torch.dtype, width: int = 0, head_size: int = 0) -> bool:
    """Whether the registry would give every op of the layer to our kernels, which the fused halves call directly."""
    fits = head_size <= LARGEST_HEAD and width <= WIDEST_ROW
    return fits and registry.all_on_triton(("rms_norm", "rope", "attention", "swiglu", "geglu"), device, dtype)


def attend(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    key_ranges: Tensor | None,
    settings: Attention,
    gains: Sequence[Tensor],
    linears: Sequence[Tensor | None],
    fused: bool,
) -> tuple[Tensor, Tensor]:
    """The heads `[B,S,H*D]`, and `x` for the residual. `linears` is the weight and bias of q, then of k, then of v."""
    if fused:
        return _Attend.apply(x.contiguous(), cos, sin, key_ranges, settings, *linears, *gains)
    norms = [(gain, norm.eps, norm.offset, norm.cast_first) for gain, norm in zip(gains, settings.norms, strict=True)]
    q, k, v = (_split(y, x, settings.head_size) for y in _plain_projections(_plain_norm(x, *norms[0]), linears))
    if len(norms) > 1:
        q, k = _plain_norm(q, *norms[1]), _plain_norm(k, *norms[2])
    options: dict[str, Any] = {"scale": settings.scale, "softcap": settings.softcap, "key_ranges": key_ranges}
    return attention(*rope(q, k, cos, sin), v, causal=key_ranges is None, **options).transpose(1, 2).flatten(2), x


def gate(
    x: Tensor, norm: Norm, kind: str, gain: Tensor, linears: Sequence[Tensor | None], fused: bool
) -> tuple[Tensor, Tensor]:
    """The gated product, and `x` for the residual. `kind` is "silu" or GELU's `approximate`."""
    if fused:
        return _Gate.apply(x.contiguous(), norm, ACTIVATIONS[kind], gain, *linears)
    gates, ups = _plain_projections(_plain_norm(x, gain, *norm), linears)
    return swiglu(gates, ups) if kind == "silu" else geglu(gates, ups, approximate=kind), x


def _plain_norm(x: Tensor, gain: Tensor, eps: float, offset: float, cast_first: bool) -> Tensor:
    return rms_norm(x, gain, eps, offset=offset, cast_first=cast_first)


def _plain_projections(normed: Tensor, linears: Sequence[Any]) -> list[Tensor]:
    return [F.linear(normed, weight, bias) for weight, bias in zip(linears[::2], linears[1::2], strict=True)]


def _split(projected: Tensor, x: Tensor, head_size: int) -> Tensor:
    return projected.view(x.shape[0], x.shape[1], -1, head_size).transpose(1, 2)


def _project(x: Tensor, gain: Tensor, norm: Norm, linears: Sequence[Any]) -> tuple[Tensor, list[Tensor]]:
    """The normalised rows `[T,H]`, already in the dtype of the weights, and their products."""
    normed = kernels.rms_norm.forward(x, gain, *norm, linears[0].dtype).flatten(0, 1)
    pairs = zip(linears[::2], linears[1::2], strict=True)
    return normed, [normed.mm(w.t()) if bias is None else torch.addmm(bias, normed, w.t()) for w, bias in pairs]


def _project_backward(
    upstream: Sequence[Tensor], dresidual: Tensor, saved: Sequence[Any], norm: Norm, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, list[Tensor | None]]:
    """Gradients for x, the gain and the linears, as `needs` asks. `saved` is x, normed, the gain and the weights."""
    x, normed, gain, *weights = saved
    dlinears: list[Tensor | None] = []
    for gradient, weight_trains, bias_trains in zip(upstream, needs[2::2], needs[3::2], strict=True):
        dlinears += gradient.t().mm(normed) if weight_trains else None, gradient.sum(0) if bias_trains else None
    if not (needs[0] or needs[1]):
        return None, None, dlinears
    dnormed = upstream[0].mm(weights[0])
    for gradient, weight in zip(upstream[1:], weights[1:], strict=True):
        dnormed.addmm_(gradient, weight)
    dx, *dgain = kernels.rms_norm.backward(dnormed.view(x.shape), x, dresidual, gain, needs[1], *norm)
    return dx, dgain[0] if dgain else None, dlinears


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, ranges: Tensor | None, settings: Attention, *parameters: Any
    ) -> tuple[Tensor, Tensor]:
        linears, (gain, *head_gains) = parameters[:6], parameters[6:]
        normed, projected = _project(x, gain, settings.norms[0], linears)
        q, k, v = (_split(y, x, settings.head_size) for y in projected)
        raw = (q, k) if head_gains else ()
        if head_gains:
            q = kernels.rms_norm.forward(q, head_gains[0], *settings.norms[1], None)
            k = kernels.rms_norm.forward(k, head_gains[1], *settings.norms[2], None)
        ctx.settings, ctx.dtypes = settings, (q.dtype, k.dtype)
        q, k = kernels.rope.rotate(q, k, cos, sin, v.dtype, v.dtype, False, False)
        ctx.masking = None, settings.scale, ranges is None, None, settings.softcap
        out, lse = kernels.attention.forward(q, k, v, None, ranges, *ctx.masking)
        normed_if_needed = normed if any(ctx.needs_input_grad[5:11:2]) else None
        ctx.save_for_backward(
            x, normed_if_needed, gain, *linears[::2], out, lse, q, k, v, ranges, cos, sin, *raw, *head_gains
        )
        return out.transpose(1, 2).flatten(2), x

    @staticmethod
    def backward(ctx: Any, dheads: Tensor, dresidual: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("the fused decoder layer")
        saved, settings, needs = ctx.saved_tensors, ctx.settings, ctx.needs_input_grad
        dout = dheads.unflatten(2, (-1, settings.head_size)).transpose(1, 2)
        dq, dk, dv, _ = kernels.attention.backward(dout, *saved[6:12], *ctx.masking)
        (cos, sin), (q_dtype, k_dtype) = saved[12:14], ctx.dtypes
        dq, dk = kernels.rope.rotate(dq, dk, cos, sin, q_dtype, k_dtype, False, True)
        dhead_gains: list[Tensor | None] = []
        if saved[14:]:
            q, k, q_gain, k_gain = saved[14:]
            dq, *dq_gain = kernels.rms_norm.backward(dq, q, None, q_gain, needs[12], *settings.norms[1])
            dk, *dk_gain = kernels.rms_norm.backward(dk, k, None, k_gain, needs[13], *settings.norms[2])
            dhead_gains = [each[0] if each else None for each in (dq_gain, dk_gain)]
        upstream = [each.transpose(1, 2).reshape(dout.shape[0] * dout.shape[2], -1) for each in (dq, dk, dv)]
        wanted = (needs[0], needs[11], *needs[5:11])
        dx, dgain, dlinears = _project_backward(upstream, dresidual, saved[:6], settings.norms[0], wanted)
        return dx, None, None, None, None, *dlinears, dgain, *dhead_gains


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Norm, activation: str, gain: Tensor, *linears: Any) -> tuple[Tensor, Tensor]:
        normed, (gates, ups) = _project(x, gain, norm, linears)
        ctx.save_for_backward(gates, ups, x, normed if any(ctx.needs_input_grad[4::2]) else None, gain, *linears[::2])
        ctx.norm, ctx.activation = norm, activation
        return kernels.glu.forward(gates, ups, activation).view(x.shape[0], x.shape[1], -1), x

    @staticmethod
    def backward(ctx: Any, dproduct: Tensor, dresidual: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("the fused decoder layer")
        (gates, ups, *saved), needs = ctx.saved_tensors, ctx.needs_input_grad
        upstream = kernels.glu.backward(dproduct.flatten(0, 1), gates, ups, ctx.activation)
        dx, dgain, dlinears = _project_backward(upstream, dresidual, saved, ctx.norm, (needs[0], *needs[3:]))
        return dx, None, None, dgain, *dlinears
