"""Dense decoder layers without gradients, on a cache of keys and values. Not public."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from liger_patch import kernels, registry
from liger_patch.ops._glu import ACTIVATIONS
from liger_patch.ops._layer_passes import Call, dropout_seed, heads_of, rotation_of
from liger_patch.ops._projection import GROUPS, projections
from liger_patch.reference import layer as reference
from liger_patch.reference.layer import AFTER_ATTENTION, AFTER_MLP, BEFORE_ATTENTION, BEFORE_MLP, GATE_UP

# From a layer's index, its call and its q, k and v side by side, to its heads `[B,H,S,D]` with tokens outermost.
Attend = Callable[[int, Call, Tensor], Tensor]


def layers(x: Tensor, calls: Sequence[Call], attend: Attend) -> Tensor:
    """Run them in a row, so that each residual add is one launch with the norm that follows it."""
    stream = x.contiguous().view(-1, x.shape[2])
    normed: Any = torch.empty_like(stream, dtype=calls[0].dtype)
    first = calls[0]
    kernels.rms_norm.forward_into(
        normed, stream, first.parameters[BEFORE_ATTENTION], first.settings.norm(BEFORE_ATTENTION)
    )
    for index, (call, following) in enumerate(zip(calls, (*calls[1:], None), strict=True)):
        project = _projector(call, x.device)
        heads = attend(index, call, project(0, normed))
        update = project(1, heads.as_strided((stream.shape[0], width := heads.shape[1] * heads.shape[3]), (width, 1)))
        stream, normed = _added(stream, update, call, AFTER_ATTENTION, call, BEFORE_MLP)
        stream, normed = _added(stream, project(3, project(2, normed)), call, AFTER_MLP, following, BEFORE_ATTENTION)
    return stream.view(x.shape)


def _projector(call: Call, device: torch.device) -> Callable[[int, Tensor], Tensor]:
    """A function that applies one of the layer's four groups of linears, and the activation after gate and up."""
    made: list[Any] = []

    def project(index: int, x: Tensor) -> Tensor:
        group = GROUPS[index]
        activation = ACTIVATIONS[call.settings.activation] if group is GATE_UP else None
        own = call.parameters[4 * group.start : 4 * group.stop]
        if not any(call.settings.adapters[group.start : group.stop]) and kernels.few_rows.suits(x, own[::4], own[1::4]):
            return kernels.few_rows.linear(x, own[::4], own[1::4], activation)
        if not made:
            made.extend(projections(call.parameters, call.settings, call.dtype, dropout_seed(call, device)))
        y = made[index].forward(x, made[index].low(x))
        return y if activation is None else kernels.glu.forward_joined(y, activation)

    return project


def _added(
    stream: Tensor, update: Tensor, call: Call, after: int, then: Call | None, before: int
) -> tuple[Tensor, Any]:
    total, update_gain = torch.empty_like(stream), call.parameters[after]
    update_eps = 0.0 if update_gain is None else call.settings.norm(after).eps
    normed, gain = (None, None) if then is None else (torch.empty_like(update), then.parameters[before])
    kernels.residual.add(
        total, stream, update, update_gain, update_eps, normed, gain, (then or call).settings.norm(before)
    )
    return total, normed


def attention(call: Call, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """For queries that are the last of the keys, or that bring their ranges."""
    ranges, scale, softcap = call.positions.ranges, call.settings.scale, call.settings.softcap
    if q.shape[2] > 1:
        return kernels.attention.forward(q, k, v, None, ranges, None, scale, ranges is None, None, softcap)[0]
    starts, ends = (None, None) if ranges is None else ranges[:, 0].unbind(1)
    return kernels.attention.attend_one(q, k, v, None, None, starts, ends, None, None, scale, None, softcap)


def layer_on_cache(x: Tensor, call: Call, update: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Tensor:
    """One layer on someone else's cache, whose `update` takes the new keys and values and returns all."""
    if registry.wants_references():
        return reference.decoder_layer(x, call.positions, call.parameters, call.settings, update)

    def attend(index: int, call: Call, qkv: Tensor) -> Tensor:
        kernels.head_rope.forward(qkv, qkv, *rotation_of(call))
        q, *new = heads_of(call, x.shape[0], qkv, qkv)
        k, v = update(*new)
        if not (
            k.shape == v.shape
            and k.shape[:2] == new[0].shape[:2]
            and k.shape[3:] == q.shape[3:]
            and k.device == v.device == q.device
        ):
            raise ValueError(
                f"the cache holds keys {list(k.shape)} on {k.device}, for new ones {list(new[0].shape)} on {q.device}"
            )
        return attention(call, q, k.to(q.dtype), v.to(q.dtype))

    return layers(x, (call,), attend)
