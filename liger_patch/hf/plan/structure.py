"""What follows from a decoder's modules alone. It is read once, and again when the guard sees a change."""

from functools import cached_property
from typing import Any

from liger_patch.hf.compat import sharding
from liger_patch.hf.compat.classes import role_of, stock_copy
from liger_patch.hf.compat.guard import ModelGuard
from liger_patch.hf.compat.inspection import is_unhooked
from liger_patch.hf.plan import attention, layer, padding, prefixes, recurrence


class Structure:
    def __init__(self, decoder: Any) -> None:
        self.guard = ModelGuard(decoder, without="embed_tokens")
        self.attention, self.causality = attention.of_modules(decoder), attention.of_causality(decoder)
        children = [(name, child) for name, child in decoder._modules.items() if name != "embed_tokens"]
        self.padding = padding.of_modules(decoder, children)
        self.is_recurrent = bool(recurrence.mixers(decoder))
        self.prefixes = prefixes.of_modules(self.guard.modules)
        self.layers = {each: layer.read(each) for each in self.guard.modules if role_of(each) == "layer"}
        self.has_bare_layers = self.padding is None and all(
            x in self.layers and is_unhooked(x) and x._compiled_call_impl is None for x in decoder.layers
        )
        self.is_sharded = any(map(sharding.is_managed, self.layers))
        self._children = dict(decoder._modules)

    @cached_property
    def stock_children(self) -> dict[str, Any] | None:
        """The decoder's children with stock's classes. None where a copy would differ from the module that it is of."""
        modules = self.guard.modules
        hooked = self.padding or any("forward" in vars(each) or sharding.is_managed(each) for each in modules)
        if hooked or any(role_of(each) == "attention" and attention.is_beyond_sdpa(each) for each in modules):
            return None
        return {name: None if child is None else stock_copy(child) for name, child in self._children.items()}

    def reading(self, module: Any) -> Any:
        """A hook or a module of the user's may change a layer in the middle of a call, so then it is read afresh."""
        return self.layers[module] if self.padding is None and module in self.layers else layer.read(module)
