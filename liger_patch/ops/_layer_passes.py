"""The two passes of a dense decoder layer on our kernels, without autograd. Not public.

Activations are `[tokens, width]` matrices. The normalised inputs and the gated product are not kept: the backward
kernels that read their sources write them again, which spares a third of a layer's memory.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_patch import kernels
from liger_patch.ops._glu import ACTIVATIONS
from liger_patch.ops._projection import projections
from liger_patch.reference.layer import (
    AFTER_ATTENTION,
    AFTER_MLP,
    BEFORE_ATTENTION,
    BEFORE_MLP,
    GATE_UP,
    K_WEIGHT,
    OF_K,
    OF_Q,
    Q_WEIGHT,
    Norm,
    Positions,
    Settings,
)


class Call(NamedTuple):
    """One layer's part in a forward pass."""

    positions: Positions
    parameters: Sequence[Any]
    settings: Settings
    dtype: torch.dtype  # of the products
    recompute: bool  # keep the input alone, as a checkpoint does


class Activations(NamedTuple):
    qkv: Tensor
    qk: Tensor  # normalised and rotated
    heads: Tensor  # a plain matrix, as offloading does not keep strides
    lse: Tensor
    attended: Tensor | None  # the two updates, where they are normalised before they are added
    transformed: Tensor | None
    middle: Tensor  # the stream between the halves
    gate_up: Tensor


def forward(x: Tensor, batch: int, call: Call) -> tuple[list[Any], Callable[[Tensor], None]]:
    """What `backward` needs, and a function that does the rest and writes the output into its argument."""
    seed = dropout_seed(call, x.device)
    layer = _Layer(x, batch, call, seed, [None] * 4)
    kept, product = layer.activations()
    assert product is not None

    def finish(out: Tensor) -> None:
        update = layer.down.forward(product, layer.lows[3]) if kept.transformed is None else kept.transformed
        layer.add(out, kept.middle, update, AFTER_MLP)

    return [x, seed, *layer.lows, *(() if call.recompute else kept)], finish


def backward(
    dout: Tensor, saved: Sequence[Any], batch: int, call: Call, needs_input: bool, needs: Sequence[bool]
) -> tuple[Tensor | None, list[Any]]:
    """The gradients of the input and of the parameters, as far as they are needed."""
    x, seed, *rest = saved
    layer, gradients = _Layer(x, batch, call, seed, rest[:4]), [None] * len(needs)
    kept = layer.activations(again=True)[0] if call.recompute else Activations(*rest[4:])
    dmiddle = layer.mlp_backward(gradients, needs, dout, kept)
    if not (needs_input or any(needs[: 4 * GATE_UP.start]) or any(needs[BEFORE_ATTENTION:BEFORE_MLP])):
        return None, gradients
    kept = kept._replace(gate_up=None)  # type: ignore[arg-type]  # frees a recomputed one
    return layer.attention_backward(gradients, needs, dmiddle, kept, needs_input), gradients


def dropout_seed(call: Call, device: torch.device) -> Tensor | None:
    drops = any(adapter and adapter.dropout for adapter in call.settings.adapters)
    return torch.randint(2**62, (1,), device=device) if drops else None


def rotation_of(call: Call) -> tuple[Tensor, Tensor, Any, Norm, int, int]:
    """The arguments that both passes of `kernels.head_rope` share."""
    (cos, sin, _), parameters, settings = call[:3]
    gains, size = None if parameters[OF_Q] is None else (parameters[OF_Q], parameters[OF_K]), settings.head_size
    heads, kv_heads = parameters[Q_WEIGHT].shape[0] // size, parameters[K_WEIGHT].shape[0] // size
    return cos, sin, gains, settings.norm(OF_Q if gains else BEFORE_MLP), heads, kv_heads


def heads_of(call: Call, batch: int, qk: Tensor, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v as `[B,H,S,D]` views: the first two of `qk`, the third of `qkv`."""
    size, length, views, start = call.settings.head_size, qkv.shape[0] // batch, [], 0
    for matrix, weight in zip((qk, qk, qkv), call.parameters[:12:4], strict=True):
        row, width = matrix.shape[1], weight.shape[0]
        strides, offset = (length * row, size, row, 1), matrix.storage_offset() + start
        views.append(matrix.as_strided((batch, width // size, length, size), strides, offset))
        start += width
    return views[0], views[1], views[2]


class _Layer:
    def __init__(self, x: Tensor, batch: int, call: Call, seed: Tensor | None, lows: list[Any]) -> None:
        self.x, self.lows, self.rotation = x, lows, rotation_of(call)
        self._heads = functools.partial(heads_of, call, batch)
        (_, _, self.ranges), self.parameters, self.settings, self.dtype, self.recompute = call
        self.qkv, self.out, self.gate_up, self.down = projections(self.parameters, self.settings, self.dtype, seed)
        self.masking: Any = (self.ranges, None, self.settings.scale, self.ranges is None, None, self.settings.softcap)

    def activations(self, again: bool = False) -> tuple[Activations, Tensor | None]:
        """All before the last product, and the gated product. A second run has the adapters' `lows` already."""

        def project(index: int, group: Any, rows: Tensor) -> Tensor:
            if not again:
                self.lows[index] = group.low(rows)
            return group.forward(rows, self.lows[index])

        qkv = project(0, self.qkv, self._normed(self.x, BEFORE_ATTENTION))
        # The gradient of a norm needs q and k as they were.
        qk = qkv if self.parameters[OF_Q] is None else qkv.new_empty(qkv.shape[0], sum(self.qkv.widths[:2]))
        kernels.head_rope.forward(qk, qkv, *self.rotation)
        heads, lse = kernels.attention.forward(*self._heads(qk, qkv), None, *self.masking)
        heads = heads.as_strided((self.x.shape[0], self.qkv.widths[0]), (self.qkv.widths[0], 1))
        attended = project(1, self.out, heads)
        middle, normed = torch.empty_like(self.x), torch.empty_like(attended)
        self.add(middle, self.x, attended, AFTER_ATTENTION, normed)
        kept_update = None if self.parameters[AFTER_ATTENTION] is None else attended
        del attended
        gate_up, product, transformed = project(2, self.gate_up, normed), None, None
        del normed
        # A norm after the MLP needs the last product for its own gradient, so only then is that part of a second run.
        sandwiched = self.parameters[AFTER_MLP] is not None
        if sandwiched or not again:
            product = kernels.glu.forward_joined(gate_up, ACTIVATIONS[self.settings.activation])
            if sandwiched:
                transformed = project(3, self.down, product)
            else:
                self.lows[3] = self.down.low(product)
        return Activations(qkv, qk, heads, lse, kept_update, transformed, middle, gate_up), product

    def add(self, total: Tensor, x: Tensor, update: Tensor, place: int, normed: Tensor | None = None) -> None:
        update_gain, norm = self.parameters[place], self.settings.norm(BEFORE_MLP)
        update_eps = 0.0 if update_gain is None else self.settings.norm(place).eps
        gain = None if normed is None else self.parameters[BEFORE_MLP]
        kernels.residual.add(total, x, update, update_gain, update_eps, normed, gain, norm)

    def mlp_backward(self, gradients: list[Any], needs: Sequence[bool], dout: Tensor, kept: Activations) -> Tensor:
        dupdate = self._update_gradient(gradients, needs, dout, kept.transformed, AFTER_MLP)
        dgate_up = kept.gate_up if self.recompute else torch.empty_like(kept.gate_up)
        activation, rebuild = ACTIVATIONS[self.settings.activation], self.down.reads_input(needs)
        if rebuild and not self.down.adapted and kernels.glu_product.suits(dupdate, self.down.weights[0]):
            weight, dlow = self.down.cast(self.down.weights[0]), None
            product = kernels.glu_product.backward(dgate_up, dupdate, weight, kept.gate_up, activation)
        else:
            product, dlow = self.down.input_gradient(dupdate)  # its gradient, until the next kernel has read that
            kernels.glu.backward_joined(dgate_up, product, kept.gate_up, activation, rebuild)
        self.down.parameter_gradients(gradients, needs, dupdate, product, self.lows[3], dlow)
        del product, dupdate
        return self._through_norm(gradients, needs, 2, dgate_up, kept.middle, dout)

    def attention_backward(
        self, gradients: list[Any], needs: Sequence[bool], dmiddle: Tensor, kept: Activations, needs_input: bool
    ) -> Tensor | None:
        dupdate = self._update_gradient(gradients, needs, dmiddle, kept.attended, AFTER_ATTENTION)
        dheads, dlow = self.out.input_gradient(dupdate)
        self.out.parameter_gradients(gradients, needs, dupdate, kept.heads, self.lows[1], dlow)
        dqkv, inputs, width = torch.empty_like(kept.qkv), self._heads(kept.qk, kept.qkv), dheads.shape[1]
        shape = inputs[0].shape
        dheads, heads = (x.as_strided(shape, (shape[2] * width, shape[3], width, 1)) for x in (dheads, kept.heads))
        kernels.attention.backward_into(*self._heads(dqkv, dqkv), dheads, heads, kept.lse, *inputs, *self.masking)
        dgains = kernels.head_rope.backward(dqkv, kept.qkv, *self.rotation, needs[OF_Q] or needs[OF_K])
        gradients[OF_Q], gradients[OF_K] = (dgains[0] if needs[OF_Q] else None), (dgains[1] if needs[OF_K] else None)
        if needs_input or needs[BEFORE_ATTENTION]:
            return self._through_norm(gradients, needs, 0, dqkv, self.x, dmiddle)
        normed, dlow = self._normed(self.x, BEFORE_ATTENTION), self.qkv.input_gradient(dqkv, wanted=False)[1]
        self.qkv.parameter_gradients(gradients, needs, dqkv, normed, self.lows[0], dlow)
        return None

    def _through_norm(
        self, gradients: list[Any], needs: Sequence[bool], index: int, dy: Tensor, x: Tensor, dresidual: Tensor
    ) -> Tensor:
        """Back through the first linears of a half and the norm before them, to the stream."""
        group, place = (self.gate_up, BEFORE_MLP) if index else (self.qkv, BEFORE_ATTENTION)
        dnormed, dlow = group.input_gradient(dy)
        dx, normed = torch.empty_like(x), torch.empty_like(dnormed) if group.reads_input(needs) else None
        gradients[place] = kernels.rms_norm.backward_into(
            dx, dnormed, x, self.parameters[place], needs[place], self.settings.norm(place), dresidual, normed
        )
        group.parameter_gradients(gradients, needs, dy, normed, self.lows[index], dlow)
        return dx

    def _update_gradient(
        self, gradients: list[Any], needs: Sequence[bool], dtotal: Tensor, update: Tensor | None, place: int
    ) -> Tensor:
        if update is None:
            return dtotal if dtotal.dtype == self.dtype else dtotal.to(self.dtype)
        dupdate, norm = torch.empty_like(update), self.settings.norm(place)
        gradients[place] = kernels.rms_norm.backward_into(
            dupdate, dtotal, update, self.parameters[place], needs[place], norm
        )
        return dupdate

    def _normed(self, x: Tensor, place: int) -> Tensor:
        out = torch.empty_like(x, dtype=self.dtype)
        return kernels.rms_norm.forward_into(out, x, self.parameters[place], self.settings.norm(place))
