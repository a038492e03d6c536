"""The gated MLP. The gated product is rebuilt in the backward pass instead of saved: one wide tensor less a layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_patch import kernels, reference
from liger_patch.engine.blocks import fp8_mlp
from liger_patch.engine.linear import Group, Pending
from liger_patch.engine.run import Run, Unsupported
from liger_patch.ops.internal import ACTIVATIONS


class MLP(NamedTuple):
    name: str
    gate_up: Group  # two linears, or one with the gate first
    down: Group
    activation: str  # "silu", or GELU's `approximate`

    @property
    def groups(self) -> tuple[Group, ...]:
        return self.gate_up, self.down

    @property
    def names(self) -> tuple[str, ...]:
        return self.gate_up.names + self.down.names

    def check(self, run: Run, hidden: int) -> None:
        widths = self.gate_up.check(run, hidden)
        if len(set(widths)) > 1 or sum(widths) % 2 or self.down.check(run, sum(widths) // 2) != [hidden]:
            raise Unsupported(f"the shapes of the weights of {self.name} do not fit together")

    def forward(self, run: Run, x: Tensor) -> Callable[[], Tensor]:
        activation = ACTIVATIONS[self.activation]
        if (product := self.gate_up.on_few_rows(run, x, activation)) is not None:
            return self.down.deferred(run, lambda: product)
        gate_up = [run.save(f"{self.name}.gate_up", self.gate_up.forward(run, x))]  # popped, to free it early
        if fp8_mlp.suits(run, self.gate_up, self.down):
            return self.down.deferred(run, lambda: fp8_mlp.product(self.down, gate_up.pop(), activation))
        return self.down.deferred(run, lambda: kernels.glu.forward_joined(gate_up.pop(), activation))

    def backward(self, run: Run, dy: Tensor, needs_input: bool) -> tuple[Any, Pending]:
        gate_up, activation = run.saved.pop(f"{self.name}.gate_up"), ACTIVATIONS[self.activation]
        if fp8_mlp.suits(run, self.gate_up, self.down):
            return fp8_mlp.backward(run, self.gate_up, self.down, dy, gate_up, activation, needs_input)
        dgate_up = gate_up if run.recomputed else torch.empty_like(gate_up)
        plain = self.down.weights and not self.down.adapters and self.down.weights[0] in run.needs
        if plain and kernels.glu_product.suits(dy, weight := run.tensors[self.down.weights[0]]):
            product = kernels.glu_product.backward(dgate_up, dy, run.cast(weight), gate_up, activation)
            _, pending = self.down.backward(run, dy, needs_input=False)
        else:
            product, pending = self.down.backward(run, dy)  # its gradient, until the next kernel has read that
            kernels.glu.backward_joined(dgate_up, product, gate_up, activation, pending is not None)
        if pending:
            pending(product)
        del product, pending
        return self.gate_up.backward(run, dgate_up, needs_input)

    def reference(self, run: Run, x: Tensor) -> Tensor:
        gate, up = self.gate_up.reference(run, x).chunk(2, 1)
        product = (
            reference.swiglu(gate, up) if self.activation == "silu" else reference.geglu(gate, up, self.activation)
        )
        return self.down.reference(run, product)
