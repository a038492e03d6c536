"""Noticing that anything about a model has changed, cheaply enough to ask at every call and before every token."""

import itertools
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from liger_patch.hf.compat.inspection import has_global_hooks, is_under_a_mode

_TENSORS = ("_parameters", "_buffers")
# The first four do nothing in a call, and the rest only describe hooks that are watched.
_UNUSED_IN_CALLS = (
    "_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks",
    "_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs",
)  # fmt: skip


class ModelGuard:
    """Keeps a shallow copy of the attributes of every module below `root`. Comparing them is one call into C.

    It does not refer to `root`, so `root` can hold it. Which tensors the modules have counts only with `tensors`, since
    FSDP exchanges them at every call.
    """

    def __init__(self, root: nn.Module, tensors: bool = False, without: str = "") -> None:
        """The child named `without` may change within."""
        children = [child for name, child in root.named_children() if name != without]
        self.root, self.modules = id(root), list(dict.fromkeys(x for child in children for x in child.modules()))
        # TRL switches checkpointing off and on at every step, and a layer reads that setting at each call anyway.
        self.layers = [vars(x) for x in self.modules if isinstance(x, GradientCheckpointingLayer)]
        # Half of an adapted model's modules are PEFT's dictionaries, of which only the entries matter.
        apart = (nn.ModuleDict, nn.ParameterDict, GradientCheckpointingLayer)
        attributes = [vars(x) for x in self.modules if not isinstance(x, apart)]
        containers: list[Any] = [root._modules, *(x._modules for x in self.modules if isinstance(x, nn.ModuleDict))]
        skipped = _UNUSED_IN_CALLS if tensors else _UNUSED_IN_CALLS + _TENSORS
        pairs = [pair for each in attributes + self.layers for pair in each.items()]
        containers += [x for name, x in pairs if isinstance(x, dict | list) and name not in skipped]
        self.empty = [each for each in containers if not each]  # mostly hooks
        self.live = attributes + [each for each in containers if each]
        self.copies = [each.copy() for each in self.live]
        self.parameters = [x._parameters for x in self.modules if x._parameters]
        self.classes: list[Any] = list(set(map(type, self.modules)))
        self.facts = self._facts()

    def holds(self, root: nn.Module) -> bool:
        try:
            same = id(root) == self.root and not any(self.empty) and self.live == self.copies
            return same and self.facts == self._facts()
        except (RuntimeError, ValueError):  # another tensor or array in the place of one, which has no truth value
            return False

    def _facts(self) -> tuple[Any, ...]:
        absent = [x is None for x in itertools.chain.from_iterable(map(dict.values, self.parameters))]
        code = [(cls.forward, hasattr(cls, "_liger_code") and cls._liger_code.holds()) for cls in self.classes]
        layers = [{name: x for name, x in each.items() if "checkpoint" not in name} for each in self.layers]
        return list(map(type, self.modules)), layers, absent, code, has_global_hooks(), is_under_a_mode()
