"""How a layer's autograd node lets a policy hold its tensors, and how they are given back when memory runs out."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from liger_patch.engine.run import Run

Result = TypeVar("Result")

holders: "weakref.WeakValueDictionary[int, Saving]" = weakref.WeakValueDictionary()  # of what can be recomputed


class Saving:
    """One call of a checkpointed layer. As it stands here, it holds nothing and the layer recomputes everything."""

    wants_activations = False  # in `store_activations`

    def store_input(self, x: Tensor) -> Tensor:
        """Before the forward pass. Returns what the node is to save in place of `x`."""
        return x

    def store_activations(self, run: Run) -> None:
        """After the forward pass. The node saves what is left in `run.saved`."""

    def load_input(self, saved: Tensor) -> Tensor:
        return saved

    def load_activations(self, run: Run) -> bool:
        """Put them back into `run.saved`, for the backward pass to overwrite. Returns whether they are complete."""
        return False

    def settle(self) -> None:
        """After either pass, even one that raised."""

    def give_back(self) -> bool:
        """Free what can be recomputed. Returns whether there was any."""
        return False


class Held(NamedTuple):
    """What a forward pass left for its backward pass."""

    layers: int  # that were checkpointed
    nbytes: int
    whole: int = 0  # the layers that recompute nothing
    attention: int = 0  # the others that do not recompute their attention
    offloaded: int = 0


def with_room(function: Callable[..., Result], *args: Any) -> Result:
    """Call it. If the GPU runs out of memory while any model keeps activations, free those and call it again."""
    try:
        return function(*args)
    except torch.OutOfMemoryError:
        if not give_back():
            raise
    return function(*args)  # out here, as the traceback holds the first attempt's tensors


def give_back() -> bool:
    living = [reference() for reference in holders.valuerefs()]
    return sum(each.give_back() for each in living if each is not None) > 0
