"""What a kind of linear provides."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from liger_patch.engine.run import Run

# The gradients that still need a linear's input, as a function of that input. Inputs are rebuilt instead of saved, by
# the very kernel that takes their gradient, so they come late.
Pending = Callable[[Tensor], None] | None


class Linear(Protocol):
    @property
    def names(self) -> tuple[str, ...]:
        """Its tensors, a quantised weight's scales included."""

    def shape(self, run: Run) -> tuple[int, ...]:
        """The widths of its output and of its input."""

    def check(self, run: Run) -> None:
        """Raise `Unsupported` unless the other methods can take its tensors."""

    def forward(self, run: Run, x: Tensor, y: Tensor, add: bool) -> None:
        """Write its output into `y`, or `add` it."""

    def input_gradient(self, run: Run, dy: Tensor, dx: Tensor, add: bool) -> None: ...

    def trains(self, run: Run) -> bool: ...

    def parameter_gradients(self, run: Run, dy: Tensor, x: Tensor) -> None:
        """Fill in those of `run.gradients` that are needed and not there yet."""

    def reference(self, run: Run, x: Tensor) -> Tensor:
        """The same function in plain torch, under autograd."""
