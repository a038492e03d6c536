"""A mixture of experts, one expert at a time."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch.reference.precision import widened


class Stack(NamedTuple):
    """One linear for each expert, `x @ (weight + scale * b @ a).T + bias`. Each tensor has the experts first."""

    weight: Any
    bias: Any = None
    a: Any = None
    b: Any = None
    scale: float = 1.0

    @property
    def transposed(self) -> "Stack":
        """The linear that takes this one's gradient back to its input."""
        a, b = (None, None) if self.a is None else (self.b.mT, self.a.mT)
        return Stack(self.weight.mT, None, a, b, self.scale)

    def unbound(self) -> "Stack":
        """Indexing a tensor would give each expert a gradient as large as the whole."""
        weight, bias, a, b = (None if each is None else each.unbind() for each in self[:4])
        return Stack(weight, bias, a, b, self.scale)

    def apply(self, expert: int, x: Tensor) -> Tensor:
        y = F.linear(x, self.weight[expert], None if self.bias is None else self.bias[expert])
        if self.a is None:
            return y
        return y + self.scale * F.linear(F.linear(x, self.a[expert].to(x.dtype)), self.b[expert].to(x.dtype))


class Gating(NamedTuple):
    activation: str = "silu"  # or "gelu", "gelu_tanh", "clamped_silu"
    interleaved: bool = False  # gates and ups alternate; or else all gates come first
    alpha: float = 1.702  # this and the limit belong to "clamped_silu"
    limit: float = 7.0

    def apply(self, gate_up: Tensor) -> Tensor:
        gate, up = (gate_up[:, ::2], gate_up[:, 1::2]) if self.interleaved else gate_up.tensor_split(2, 1)
        if self.activation == "clamped_silu":
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
            return (up + 1) * (gate * torch.sigmoid(self.alpha * gate))
        approximate = "tanh" if self.activation == "gelu_tanh" else "none"
        return (F.silu(gate) if self.activation == "silu" else F.gelu(gate, approximate=approximate)) * up


def route(logits: Tensor, top: int, normalises: bool, scale: float, gains: Tensor | None) -> tuple[Tensor, Tensor]:
    shares, chosen = (widened(logits) * scale).softmax(1).topk(top)
    shares = shares / shares.sum(1, keepdim=True) if normalises else shares
    return chosen, shares if gains is None else shares * gains[chosen]


def mixture(x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Stack, down: Stack, gating: Gating) -> Tensor:
    if not len(down.weight):
        return x * 0
    first, second, out = gate_up.unbound(), down.unbound(), widened(torch.zeros_like(x))
    for expert in range(len(first.weight)):
        tokens, ranks = torch.where(chosen == expert)
        rows = second.apply(expert, gating.apply(first.apply(expert, x[tokens])))
        out = out.index_add(0, tokens, (widened(rows) * shares[tokens, ranks, None]).to(out.dtype))
    return out.to(x.dtype)


def experts(
    x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, gate_up_bias: Tensor | None,
    down_bias: Tensor | None, *gating: Any,
) -> Tensor:  # fmt: skip
    return mixture(x, chosen, weights, Stack(gate_up, gate_up_bias), Stack(down, down_bias), Gating(*gating))
