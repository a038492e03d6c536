"""Keeping the activations that fit, so that checkpointed layers recompute only the rest.

Attention's outputs come first, being small and dear, and then whole layers. Nothing is predicted: a layer saves all its
activations, as it would in its backward pass anyway, and then the budget takes away what does not fit. They are held
beside autograd, so that they can be freed at any time, and the layer then recomputes as if they had never been kept.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from liger_patch.engine.call import LayerCall
from liger_patch.engine.memory import free, saving
from liger_patch.engine.memory.saving import Held, Saving
from liger_patch.engine.run import Run

MARGIN = 0.05  # of the device stays free, for fragments and workspaces. It grows by as much after each shortage.
WORKING_LAYERS = 2  # a backward pass needs up to this many times a layer's activations
OPTIMIZER_BYTES = 8  # for each trained number: Adam's two moments
GRAPHS_SHARE = 0.25  # of the spare memory, as a pool cannot be given back in the middle of a step


@dataclass(eq=False)
class Pooled:
    """The first layers, whose CUDA graphs keep their activations in a pool."""

    layers: int = 0
    nbytes: int = 0


class History:
    """What one model's passes tell the next."""

    def __init__(self) -> None:
        self.bytes_per_token: dict[int, float] = {}  # of each layer's activations
        self.holders: weakref.WeakSet[Kept | Pooled] = weakref.WeakSet()
        self.shortages = 0
        self.ran_short = self.ran_backward = False
        self.has_stepped = False  # so the optimizer has its state


class Demand(NamedTuple):
    """What a step will need besides the layers' activations."""

    layers: int
    trained: list[Tensor]
    loss_bytes: int


class Budget:
    """One forward pass's."""

    def __init__(self, history: History, limit: float, demand: Demand) -> None:
        """`limit` is the most bytes that the model may keep, over all the passes that await their backward pass."""
        self.history, self.limit, self.demand = history, limit, demand
        self.device: torch.device | None = None
        self.layers = self.largest = 0
        self.spare = self.allowed = 0.0  # on the device, and within the limit
        self.gradients = 0  # the bytes of those to come, from the present layer on
        self.kept: weakref.WeakValueDictionary[int, Kept] = weakref.WeakValueDictionary()
        self.pooled: Pooled | None = None  # if the pass runs on graphs

    def prepare(self, x: Tensor, call: LayerCall) -> LayerCall:
        if x.device != self.device:
            self._measure(x)
        call.saving = Kept(self, call.layer.always_saved, wants_activations=min(self.spare, self.allowed) > 0)
        self.layers += 1
        return call

    def admit(self, kept: "Kept", run: Run) -> None:
        """Take a layer's activations, and then drop the cheapest until the rest fit."""
        self.kept[kept.index] = saving.holders[id(kept)] = kept
        self.history.holders.add(kept)
        self.history.bytes_per_token[kept.index] = kept.nbytes / kept.tokens
        self.largest = max(self.largest, kept.nbytes)
        self._spend(kept.nbytes)
        self.spare -= _nbytes(run.saved.values())
        for reduce in (Kept.keep_attention, Kept.keep_nothing) if self._is_overdrawn() else ():
            for each in reversed(list(self.kept.values())):
                if each.device == self.device and self._is_overdrawn():
                    self._spend(-each.nbytes)
                    reduce(each)
                    self._spend(each.nbytes)
        # This layer's gradients come only after the later layers have freed their activations.
        own = min(self.gradients, _gradients_to_come(run.tensors.values()))
        self.spare, self.gradients = self.spare + own, self.gradients - own

    def for_graphs(self, tokens: int) -> Pooled:
        """What a new pool for that many tokens may keep."""
        room, pooled = min(self.spare * GRAPHS_SHARE, self._within_limit()), Pooled()
        while 0 < (size := int(self.history.bytes_per_token.get(pooled.layers, 0) * tokens)) <= room - pooled.nbytes:
            pooled.layers, pooled.nbytes = pooled.layers + 1, pooled.nbytes + size
        self.history.holders.add(pooled)
        return pooled

    def held(self) -> Held:
        if self.pooled is not None:
            return Held(self.layers, self.pooled.nbytes, self.pooled.layers)
        kept = [each for each in self.kept.values() if each.nbytes]
        whole = sum(each.is_whole for each in kept)
        return Held(self.layers, sum(each.nbytes for each in kept), whole, len(kept) - whole)

    def _measure(self, x: Tensor) -> None:
        history, (layers, trained, loss_bytes) = self.history, self.demand
        self.device, self.gradients = x.device, _gradients_to_come(trained)
        history.has_stepped |= history.ran_backward and self.gradients == _nbytes(trained)
        history.shortages, history.ran_short = history.shortages + history.ran_short, False
        optimizer = 0 if history.has_stepped else OPTIMIZER_BYTES * sum(map(Tensor.numel, trained))
        needed = (layers - self.layers) * x.nbytes + self.gradients + optimizer + loss_bytes
        self.spare = spare_bytes(x.device, history.shortages) - needed
        if self.spare < 0 and sum(each.keep_nothing() for each in list(history.holders) if isinstance(each, Kept)):
            self.spare = spare_bytes(x.device, history.shortages) - needed  # earlier passes had taken this one's room
        self.allowed = self._within_limit()

    def _within_limit(self) -> float:
        return self.limit - sum(each.nbytes for each in self.history.holders)

    def _spend(self, nbytes: int) -> None:
        self.spare, self.allowed = self.spare - nbytes, self.allowed - nbytes

    def _is_overdrawn(self) -> bool:
        return self.allowed < 0 or self.spare < WORKING_LAYERS * self.largest


class Kept(Saving):
    """One layer's activations: all, those of its attention, or none."""

    def __init__(self, budget: Budget, always_saved: frozenset[str], wants_activations: bool) -> None:
        self.budget, self.always_saved, self.wants_activations = budget, always_saved, wants_activations
        self.index, self.device = budget.layers, budget.device
        self.activations: dict[str, Tensor] = {}
        self.nbytes = self.tokens = 0
        self.is_whole = False

    def store_input(self, x: Tensor) -> Tensor:
        self.tokens, self.wants_activations = len(x), self.wants_activations and not self.budget.history.ran_short
        return x

    def store_activations(self, run: Run) -> None:
        if self.wants_activations:
            self._hold({name: run.saved.pop(name) for name in run.saved.keys() - self.always_saved}, True)
            # A side output is a view of an activation, and whoever gets it may write to it.
            run.outputs = {name: run.outputs[name].clone() for name in run.wanted}
            self.budget.admit(self, run)

    def load_activations(self, run: Run) -> bool:
        self.budget.history.ran_backward, is_whole = True, self.is_whole
        run.saved |= self.activations
        self.keep_nothing()
        return is_whole

    def give_back(self) -> bool:
        self.budget.history.ran_short |= self.nbytes > 0
        return self.keep_nothing()

    def keep_attention(self) -> None:
        blocks = [name.removesuffix(".lse") for name in self.activations if name.endswith(".lse")]
        self._hold({name: self.activations[name] for each in blocks for name in (f"{each}.heads", f"{each}.lse")})

    def keep_nothing(self) -> bool:
        """Returns whether that freed anything."""
        had_any = self.nbytes > 0
        self._hold({})
        return had_any

    def _hold(self, activations: dict[str, Tensor], is_whole: bool = False) -> None:
        self.activations, self.is_whole, self.nbytes = activations, is_whole, _nbytes(activations.values())


def spare_bytes(device: torch.device, shortages: int = 0) -> float:
    available, total = free.on_device(device)
    return available - MARGIN * (1 + shortages) * total


def _nbytes(tensors: Iterable[Tensor]) -> int:
    return sum(x.numel() * x.element_size() for x in {id(x): x for x in tensors}.values())


def _gradients_to_come(tensors: Iterable[Tensor]) -> int:
    return _nbytes(x for x in tensors if x.requires_grad and x.is_leaf and x.grad is None)
