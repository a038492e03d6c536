"""The two ops of a gated delta layer that look back along a row."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch import kernels
from liger_patch.ops import _checks as check
from liger_patch.ops._attention import LARGEST_COUNT
from liger_patch.ops._dispatch import autocast_dtype, define, first_order_only, present, select
from liger_patch.ops._rms_norm import rms_norm

LARGEST_DELTA_HEAD = 128
MOST_TAPS = 8


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = "silu",
    document_ids: Tensor | None = None,
    initial_state: Tensor | None = None,
) -> Tensor:
    """Convolve each channel of `x` `[B,S,C]` with its row of `weight` `[C,taps]`, whose last tap is the token's own.

    A token sees only its run of equal `document_ids` `[B,S]`. `initial_state` `[B,N,C]` holds the inputs that came
    before each row's first document, of which the last `taps - 1` count.
    """
    check.tensor("causal_conv", "x", x, ("batch", "tokens", "channels"))
    check.tensor("causal_conv", "weight", weight, (x.shape[2], "taps"))
    check.one_of("causal_conv", "activation", activation, ("silu", None))
    if weight.shape[1] == 0:
        raise ValueError(f"causal_conv: weight has shape {list(weight.shape)}; expected at least one tap")
    if bias is not None:
        check.tensor("causal_conv", "bias", bias, x.shape[2:])
    if initial_state is not None:
        check.tensor("causal_conv", "initial_state", initial_state, (len(x), "tokens", x.shape[2]))
    x, starts = x.to(autocast_dtype(x)), _starts("causal_conv", document_ids, x)
    traits = present(many_taps=weight.shape[1] > MOST_TAPS, huge_count=x.shape[0] * x.shape[1] > LARGEST_COUNT)
    run = select("causal_conv", traits, x=x, weight=weight, bias=bias, document_ids=starts, initial_state=initial_state)
    if initial_state is None:
        return run(x, weight, bias, starts, activation or "identity")
    earlier = initial_state.shape[1]
    starts = None if starts is None else F.pad(starts + earlier * (starts > 0).int(), (earlier, 0))
    x = torch.cat([initial_state.to(x.dtype), x], 1)
    return run(x, weight, bias, starts, activation or "identity")[:, earlier:]


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize: bool = False,
    document_ids: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
) -> Any:
    """For each token and head: `S *= exp(g)`, then `S += k^T beta (v - k S)`, and the output is `scale * q S`.

    q and k are `[B,S,Hk,K]`, v is `[B,S,H,V]` with H a multiple of Hk, and `g` and `beta` are `[B,S,H]`. The keys are
    to have unit length, and `normalize` gives that to q and k. Each run of equal `document_ids` `[B,S]` starts from a
    state of zeros, or a row's first from `initial_state` `[B,H,K,V]`. `return_state` adds each row's last, in fp32.
    """
    op = "gated_delta_rule"
    check.tensor(op, "q", q, ("batch", "tokens", "key heads", "key size"))
    check.tensor(op, "k", k, q.shape)
    check.tensor(op, "v", v, (*q.shape[:2], "heads", "value size"))
    check.tensor(op, "g", g, v.shape[:3])
    check.tensor(op, "beta", beta, v.shape[:3])
    (batch, length, key_heads, keys), (_, _, heads, values) = k.shape, v.shape
    if 0 in (key_heads, keys, heads, values):
        raise ValueError(f"{op}: k has shape {list(k.shape)} and v {list(v.shape)}; expected heads that are not empty")
    if heads % key_heads:
        raise ValueError(f"{op}: {heads} value heads cannot be grouped over {key_heads} key heads; expected a multiple")
    if initial_state is not None:
        check.tensor(op, "initial_state", initial_state, (batch, heads, keys, values))
    scale = keys**-0.5 if scale is None else check.number(op, "scale", scale)
    q, k, v = (x.to(autocast_dtype(x)) for x in (q, k, v))
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"{op}: q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; expected one dtype")
    traits = present(huge_head=max(keys, values) > LARGEST_DELTA_HEAD, huge_count=batch * length > LARGEST_COUNT)
    starts = _starts(op, document_ids, v)
    run = select(op, traits, q=q, k=k, v=v, g=g, beta=beta, document_ids=starts, initial_state=initial_state)
    q, k = (_unit_length(q), _unit_length(k)) if normalize else (q, k)
    out, state = run(q, k, v, g, beta, starts, initial_state, scale)
    return (out, state) if return_state else out


def _unit_length(x: Tensor) -> Tensor:
    """`x / sqrt(sum(x^2) + 1e-6)` over the last dimension."""
    size = x.shape[-1]
    gain = torch.full((size,), size**-0.5, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
    return rms_norm(x, gain, 1e-6 / size, cast_first=False)


def _starts(op: str, document_ids: Tensor | None, x: Tensor) -> Tensor | None:
    """The first token of each token's document."""
    if document_ids is None:
        return None
    check.tensor(op, "document_ids", document_ids, x.shape[:2], check.INTEGERS)
    places = torch.arange(x.shape[1], dtype=torch.int32, device=document_ids.device)
    return (places * (document_ids != document_ids.roll(1, 1))).cummax(1).values


def _tokens(x: Tensor) -> Tensor:
    """`[B,S,...]` as `[tokens,...]`. A copy, unless its last dimension can be loaded 16 bytes at a time as it is."""
    x = x.flatten(0, 1)
    plain = x.stride(-1) == 1 and all(0 < stride < 2**24 and stride % 16 == 0 for stride in x.stride()[:-1])
    return x if plain else x.contiguous()


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, starts: Tensor | None, activation: str) -> Tensor:
        operands = _tokens(x), weight.contiguous(), None if bias is None else bias.contiguous(), starts
        ctx.save_for_backward(*operands)
        ctx.activation = activation
        return kernels.conv.forward(*operands, x.shape[1], activation, 0, 0).view(x.shape)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("causal_conv")
        x, weight, bias, starts = ctx.saved_tensors
        dx, sums = kernels.conv.backward(dy.flatten(0, 1), x, weight, bias, starts, dy.shape[1], ctx.activation)
        dweight, dbias = kernels.conv.parameter_gradients(sums, weight)
        return dx.view(dy.shape), dweight, None if bias is None else dbias.to(bias.dtype), None, None


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, starts: Any, initial: Any, *settings: Any
    ) -> tuple[Tensor, Tensor]:
        (scale, tracked), given = settings, None if initial is None else initial.contiguous()
        operands = _tokens(q), _tokens(k), _tokens(v), g.flatten(0, 1), beta.flatten(0, 1), starts
        out, final, *saved = kernels.delta.forward(*operands, v.shape[1], scale, given, tracked)
        ctx.save_for_backward(*operands, *saved)
        ctx.scale, ctx.state_dtype = scale, None if initial is None else initial.dtype
        return out.view(v.shape), final

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dfinal: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("gated_delta_rule")
        (q, k, v, g, beta, starts, *saved), (batch, length, *_) = ctx.saved_tensors, dout.shape
        found = kernels.delta.backward(dout.flatten(0, 1), dfinal, saved, q, k, v, g, beta, starts, length, ctx.scale)
        dinitial = None if ctx.state_dtype is None else found[5].to(ctx.state_dtype)
        return *(x.view(batch, length, *x.shape[1:]) for x in found[:5]), None, dinitial, None, None


def _on_kernels(*args: Any) -> tuple[Tensor, Tensor]:
    tracked = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args)
    return _DeltaRule.apply(*args, tracked)


define("causal_conv", lambda *args: _Conv.apply(*args))
define("gated_delta_rule", _on_kernels)
