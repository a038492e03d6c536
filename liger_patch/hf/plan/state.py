"""What a patched model remembers: its options, and on its decoder whatever lasts from one call to the next."""

import contextlib
from dataclasses import dataclass
from typing import Any

from torch import nn

from liger_patch.engine.graphs import TrainingGraphs
from liger_patch.engine.memory import offloading
from liger_patch.engine.memory.keeping import History
from liger_patch.engine.memory.saving import Held
from liger_patch.hf.compat.inspection import is_replica
from liger_patch.hf.options import Options
from liger_patch.hf.plan.decisions import Plan
from liger_patch.hf.plan.structure import Structure

_STRUCTURES = 4  # DPO switches its adapters off and on at every step, in training and in evaluation


@dataclass(frozen=True)
class Record:
    """Kept on a patched model, as `_liger_patch`."""

    options: Options
    process_wide: bool
    failed: tuple[tuple[str, str], ...] = ()  # the parts that did not pass the check, and why
    lenient: tuple[str, ...] = ()  # the parts for which `strict` does not raise


class State:
    """Kept on the decoder, as `_liger_state`. DataParallel's replicas share it, and a copy starts afresh."""

    def __init__(self, needs_padding: bool = False) -> None:
        self.needs_padding = needs_padding  # a loss has used the outputs at padded positions
        self.labels_hidden = False  # it has been called with labels that a user's code kept from it
        self.last: Plan | None = None
        self.graphs = TrainingGraphs()
        self.memory = History()
        self.held: Held | None = None  # by the last call, under `activation_memory`
        self.runners: list[Any] = []  # the idle one of `generate()`
        self._structures: list[Structure] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (self.needs_padding,)

    def structure(self, decoder: nn.Module) -> Structure:
        found = next((each for each in self._structures if each.guard.holds(decoder)), None) or Structure(decoder)
        if not is_replica(decoder):
            self._structures = [found, *(each for each in self._structures if each is not found)][:_STRUCTURES]
        return found

    def release(self, training: bool = True, generation: bool = True) -> None:
        """Give the memory of graphs and caches back. A call that is using them holds on until it ends."""
        if training:
            self.graphs.release()
        if generation:
            with contextlib.suppress(IndexError):  # taken out meanwhile, as another thread may be looking for it
                (runner := self.runners.pop()).reset()
                self.runners[:] = [] if training else [runner]
        if training and generation:
            self._structures = []
            offloading.release()


def record_of(model: nn.Module) -> Record | None:
    return vars(model).get("_liger_patch")


def state_of(decoder: nn.Module) -> State:
    return vars(decoder).get("_liger_state") or vars(decoder).setdefault("_liger_state", State())


def new_plan(model: nn.Module) -> Plan:
    record = record_of(model)
    return Plan() if record is None else Plan(record.options.strict, lenient=record.lenient)
