"""Noticing that anything about a model has changed, cheaply enough to ask at every call and before every token."""

import itertools
from typing import Any

from torch import nn

from liger_patch.hf.compat.inspection import has_global_hooks, is_under_a_mode

_TENSORS = ("_parameters", "_buffers")


class ModelGuard:
    """Keeps a shallow copy of the attributes of every module below `root`. Comparing them is one call into C.

    It does not refer to `root`, so `root` can hold it. Which tensors the modules have counts only with `tensors`, since
    FSDP exchanges them at every call.
    """

    def __init__(self, root: nn.Module, tensors: bool = False) -> None:
        self.root, self.modules = id(root), list(root.modules())[1:]
        # Half of an adapted model's modules are PEFT's dictionaries, of which only the entries matter.
        attributes = [vars(x) for x in self.modules if not isinstance(x, nn.ModuleDict | nn.ParameterDict)]
        containers: list[Any] = [root._modules, *(x._modules for x in self.modules if isinstance(x, nn.ModuleDict))]
        skipped = () if tensors else _TENSORS
        containers += [
            x for each in attributes for name, x in each.items() if isinstance(x, dict | list) and name not in skipped
        ]
        self.empty = [each for each in containers if not each]  # mostly hooks
        self.live = attributes + [each for each in containers if each]
        self.copies = [each.copy() for each in self.live]
        self.parameters = [x._parameters for x in self.modules if x._parameters]
        self.classes: list[Any] = list(set(map(type, self.modules)))
        self.facts = self._facts()

    def holds(self, root: nn.Module) -> bool:
        try:
            same = id(root) == self.root and not any(self.empty) and self.live == self.copies
        except (RuntimeError, ValueError):  # another tensor or array in the place of one, which has no truth value
            return False
        return same and self.facts == self._facts()

    def _facts(self) -> tuple[Any, ...]:
        absent = [x is None for x in itertools.chain.from_iterable(map(dict.values, self.parameters))]
        code = [(cls.forward, hasattr(cls, "_liger_code") and cls._liger_code.holds()) for cls in self.classes]
        return list(map(type, self.modules)), absent, code, has_global_hooks(), is_under_a_mode()
