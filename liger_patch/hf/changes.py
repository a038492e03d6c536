"""Noticing that a model has changed, cheaply enough to ask before every token."""

from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

_CHANGED_IN_PLACE = ("_modules", "_parameters", "_buffers", "scaling", "merged_adapters")  # the last two are PEFT's


class Witness:
    """Keeps a shallow copy of every module's attributes. Comparing them is one call into C."""

    def __init__(self, model: nn.Module) -> None:
        # Most of an adapted model's modules are PEFT's dictionaries, of which only the active entry matters.
        self.live: list[Any] = [vars(x) for x in model.modules() if not isinstance(x, nn.ModuleDict | nn.ParameterDict)]
        inner = [attributes.get(name) for attributes in self.live for name in _CHANGED_IN_PLACE]
        self.live += [each for each in inner if type(each) in (dict, list) and (each or type(each) is list)]
        self.copies, self.hooks = [each.copy() for each in self.live], RemovableHandle.next_id

    def saw_a_change(self) -> bool:
        try:
            return self.hooks != RemovableHandle.next_id or self.live != self.copies
        except RuntimeError:  # another tensor in the place of one, whose comparison has no truth value
            return True
