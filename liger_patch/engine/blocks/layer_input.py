"""Gemma 4's per-layer input: a narrow embedding of each token, gated by the hidden state and projected up to it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_patch import kernels, reference
from liger_patch.engine.linear import Group, Pending
from liger_patch.engine.run import Run, Unsupported
from liger_patch.ops.internal import ACTIVATIONS

EMBEDDING = "per_layer_input"  # its side input


class LayerInput(NamedTuple):
    """`out(activation(gate(x)) * embedding)`"""

    name: str
    gate: Group
    out: Group
    activation: str  # "silu", or GELU's `approximate`

    @property
    def groups(self) -> tuple[Group, ...]:
        return self.gate, self.out

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.gate.names, *self.out.names, EMBEDDING)

    def check(self, run: Run, hidden: int) -> None:
        """A forecast has no embedding."""
        (width,), given = self.gate.check(run, hidden), run.tensors.get(EMBEDDING)
        if self.out.check(run, width) != [hidden]:
            raise Unsupported(f"the shapes of the weights of {self.name} do not fit together")
        if given is not None and (given.shape[1] != width or given.dtype not in (run.dtype, torch.float32)):
            raise Unsupported(f"its {EMBEDDING} is {given.dtype} and {given.shape[1]} wide, for a gate of {width}")

    def forward(self, run: Run, x: Tensor) -> Callable[[], Tensor]:
        product = self.gate.on_few_rows(run, x, ACTIVATIONS[self.activation], run.tensors[EMBEDDING])
        if product is not None:
            return self.out.deferred(run, lambda: product)
        gate = run.save(f"{self.name}.gate", self.gate.forward(run, x))
        return self.out.deferred(run, lambda: self._product(run, gate))

    def backward(self, run: Run, dy: Tensor, needs_input: bool) -> tuple[Any, Pending]:
        (dproduct, pending), gate = self.out.backward(run, dy), run.saved.pop(f"{self.name}.gate")
        if pending:
            pending(self._product(run, gate))
        activation = ACTIVATIONS[self.activation]
        dgate, run.gradients[EMBEDDING] = kernels.glu.backward(dproduct, gate, run.tensors[EMBEDDING], activation)
        return self.gate.backward(run, dgate, needs_input)

    def reference(self, run: Run, x: Tensor) -> Tensor:
        halves = self.gate.reference(run, x), run.tensors[EMBEDDING]
        product = reference.swiglu(*halves) if self.activation == "silu" else reference.geglu(*halves, self.activation)
        return self.out.reference(run, product)

    def _product(self, run: Run, gate: Tensor) -> Tensor:
        return run.cast(kernels.glu.forward(gate, run.tensors[EMBEDDING], ACTIVATIONS[self.activation]))
