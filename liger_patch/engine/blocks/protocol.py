"""What a kind of block provides. It is hashable, and equal to another that computes the same."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from liger_patch.engine.linear import Group, Pending
from liger_patch.engine.run import Run


class Block(Protocol):
    @property
    def groups(self) -> tuple[Group, ...]: ...

    @property
    def names(self) -> tuple[str, ...]:
        """Its parameters and its side inputs."""

    def check(self, run: Run, hidden: int) -> None:
        """Raise `Unsupported` unless the kernels can take its tensors, for an input and an output of that width."""

    def forward(self, run: Run, x: Tensor) -> Callable[[], Tensor]:
        """Compute and save what the backward pass needs. The function that is returned computes the output.

        A recomputation never calls that, which spares it the block's last product. With `run.state` it decodes.
        """

    def backward(self, run: Run, dy: Tensor, needs_input: bool) -> tuple[Any, Pending]:
        """As `Group.backward`. It must not write to `dy`."""

    def reference(self, run: Run, x: Tensor) -> Tensor:
        """The same function in plain torch, under autograd."""
