"""All of a decoder's layers as one call, though transformers' `forward` calls them one by one."""

from collections.abc import Callable

from torch import Tensor

from liger_patch.ops._layer_graphs import one_by_one
from liger_patch.ops._layer_passes import Call

STACK = "liger_stack"  # transformers hands a decoder's unknown keywords down to its layers


class Stack:
    """Collects the calls of a decoder's layers, each of which hands its input on untouched, until the last runs all."""

    def __init__(self, layers: int, run: Callable[[Tensor, list[Call]], Tensor]) -> None:
        self.layers, self.run = layers, run
        self.calls: list[Call] = []
        self.x: Tensor | None = None

    def add(self, x: Tensor, call: Call) -> Tensor:
        if self.calls and x is not self.x:
            raise RuntimeError("the decoder changes its hidden states between layers; patch with cuda_graphs=False")
        self.x = x
        self.calls.append(call)
        return self.run(x, self.calls) if len(self.calls) == self.layers else x

    @property
    def finished(self) -> bool:
        return 0 < self.layers == len(self.calls)

    def abandon(self, x: Tensor) -> Tensor:
        """Catch up, for a layer that cannot be fused."""
        calls, self.calls, self.layers = self.calls, [], 0
        return one_by_one(x, calls)
