"""A dense decoder layer: what the fused layer is given, and what it computes from that."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from liger_patch.reference.activations import geglu, swiglu
from liger_patch.reference.attend import attention
from liger_patch.reference.norm import rms_norm
from liger_patch.reference.rotary import rope

# A layer's parameters are one flat list, with None for those it lacks. Each of the seven linears has four places: its
# weight, its bias, and its adapter's A and B. The six gains follow.
QKV, OUT, GATE_UP, DOWN = range(0, 3), range(3, 4), range(4, 6), range(6, 7)
Q_WEIGHT, K_WEIGHT, GAINS = 0, 4, 28
BEFORE_ATTENTION, OF_Q, OF_K, AFTER_ATTENTION, BEFORE_MLP, AFTER_MLP = range(GAINS, GAINS + 6)


class Norm(NamedTuple):
    eps: float
    offset: float
    cast_first: bool


class Adapter(NamedTuple):
    scale: float
    dropout: float


class Settings(NamedTuple):
    norms: tuple[Any, ...]  # a Norm or None for each gain
    adapters: tuple[Any, ...]  # an Adapter or None for each linear
    head_size: int
    scale: float
    softcap: float | None
    activation: str  # "silu", or GELU's `approximate`

    def norm(self, place: int) -> Norm:
        return self.norms[place - GAINS]


class Positions(NamedTuple):
    """Where each token stands: its rotary angles `[1 or B,S,D]`, and its keys `[B,S,2]` unless it is plainly causal."""

    cos: Tensor
    sin: Tensor
    ranges: Tensor | None


def adapted_linear(x: Tensor, weight: Tensor, bias: Tensor | None, a: Any, b: Any, adapter: Adapter | None) -> Tensor:
    y = F.linear(x, weight, bias)
    if adapter is None:
        return y
    return (y + F.linear(F.linear(F.dropout(x.to(a.dtype), adapter.dropout), a), b) * adapter.scale).to(y.dtype)


def decoder_layer(
    x: Tensor, positions: Positions, parameters: Sequence[Any], settings: Settings, update_cache: Any = None
) -> Tensor:
    def normed(y: Tensor, place: int) -> Tensor:
        return y if parameters[place] is None else rms_norm(y, parameters[place], *settings.norm(place))

    def projected(y: Tensor, linears: range) -> list[Tensor]:
        return [adapted_linear(y, *parameters[4 * i : 4 * i + 4], settings.adapters[i]) for i in linears]  # type: ignore[call-arg]

    q, k, v = (
        y.unflatten(2, (-1, settings.head_size)).transpose(1, 2) for y in projected(normed(x, BEFORE_ATTENTION), QKV)
    )
    q, k = rope(normed(q, OF_Q), normed(k, OF_K), positions.cos, positions.sin)
    k, v = (k, v) if update_cache is None else update_cache(k, v)
    ranges = positions.ranges
    heads = attention(
        q.to(v.dtype), k.to(v.dtype), v, settings.scale, ranges is None, None, settings.softcap, None, ranges
    )
    x = x + normed(projected(heads.transpose(1, 2).flatten(2), OUT)[0], AFTER_ATTENTION)
    gate, up = projected(normed(x, BEFORE_MLP), GATE_UP)
    product = swiglu(gate, up) if settings.activation == "silu" else geglu(gate, up, settings.activation)
    return x + normed(projected(product, DOWN)[0], AFTER_MLP)
