"""Which groups of linears run in FP8, and the lasting FP8 copy of frozen weights."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from liger_patch import hardware, kernels
from liger_patch.engine.linear import Dense, FourBit, FP8Group, Group
from liger_patch.engine.memory.saving import with_room
from liger_patch.hf.compat import sharding
from liger_patch.hf.read.module import Reader
from liger_patch.reference.fp8 import MULTIPLE

# By the dictionaries that hold the weights. A model is read again when its adapters are switched, and all its
# readings share one copy, which goes with the last of them.
_copies: weakref.WeakValueDictionary[tuple[int, ...], "FrozenCopy"] = weakref.WeakValueDictionary()
_BESIDE_DORA = "they read the same input as a DoRA adapter"


def group(reader: Reader, plain: Group, owner: nn.Module, children: Sequence[str]) -> Group:
    """`plain` in FP8, or as it is with the reason noted."""
    reasons = [_refusal(reader, base) for base in plain.bases]
    # Also while it is switched off, or a reference pass would be rounded and the policy not.
    reasons += [_BESIDE_DORA for child in children if any(getattr(owner._modules[child], "use_dora", {}).values())]
    if reason := next(filter(None, reasons), None):
        reader.not_in_fp8 += [reason] * len(plain.linears)
        return plain
    found = FP8Group(plain.linears)
    # A copy would undo what quantising or sharding saves.
    if found.weights and not sharding.is_managed(owner) and hardware.HAS_TRITON:
        stores = [reader.sources[name][0] for name in found.weights]
        copy = _copies.setdefault(tuple(map(id, stores)), FrozenCopy(stores))
        reader.fetchers.append(lambda: dict(zip(found.kept, copy.tensors(), strict=False)))
    return found


def _refusal(reader: Reader, base: Any) -> str | None:
    if type(base) not in (Dense, FourBit):
        return f"they read the same input as a {type(base).__name__} adapter"
    shape = base.size if type(base) is FourBit else reader.sources[base.weight][0]["weight"].shape
    if len(shape) != 2 or any(size % MULTIPLE for size in shape):
        return f"a width of theirs, or of a linear on the same input, is no multiple of {MULTIPLE}"
    return None


class FrozenCopy:
    """The buffers for a group's weights in FP8. They stay in place, so that CUDA graphs can hold their addresses.

    The layer's own kernel fills them, wherever a sample of the weights differs from the one that it stored. So it also
    notices a write through `.data`, as PEFT's merge is. A change that torch has counted spoils all the samples.
    """

    def __init__(self, stores: Sequence[dict[str, Any]]) -> None:
        self.stores = stores
        self.buffers: tuple[Tensor, ...] = ()
        self.layout: list[Any] = []
        self.versions: list[Any] = []

    def tensors(self) -> tuple[Tensor, ...]:
        """Empty unless all the weights are frozen."""
        weights: list[Any] = [store.get("weight") for store in self.stores]
        if not all(type(x) is nn.Parameter and not x.requires_grad and x.dim() == 2 for x in weights):
            self.buffers, self.layout = (), []
            return ()
        layout = [(x.shape, x.device) for x in weights]
        versions = [(id(x), x.data_ptr(), x.is_inference() or x._version) for x in weights]
        if (layout, versions) != (self.layout, self.versions):
            with torch.inference_mode(False), torch.no_grad():
                if layout != self.layout:
                    self.buffers = with_room(_allocate, weights)
                self.buffers[2].fill_(torch.nan)
            self.layout, self.versions = layout, versions
        return self.buffers


def _allocate(weights: list[Tensor]) -> tuple[Tensor, ...]:
    values, scales = kernels.fp8.Rows.empty(sum(map(len, weights)), weights[0].shape[1], weights[0])
    return values, scales, scales.new_empty(len(scales), kernels.fp8.SAMPLE.value)
