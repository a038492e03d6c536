"""What follows from a decoder's modules alone. It is read once, and again when the guard sees a change."""

from typing import Any

from liger_patch.hf.compat import sharding
from liger_patch.hf.compat.classes import role_of
from liger_patch.hf.compat.guard import ModelGuard
from liger_patch.hf.plan import attention, layer, padding


class Structure:
    def __init__(self, decoder: Any) -> None:
        self.guard = ModelGuard(decoder)
        self.attention, self.causality = attention.of_modules(decoder), attention.of_causality(decoder)
        children = [(name, child) for name, child in decoder._modules.items() if name != "embed_tokens"]
        self.padding = padding.of_modules(decoder, children)
        self.layers = {each: layer.read(each) for each in self.guard.modules if role_of(each) == "layer"}
        self.is_sharded = any(map(sharding.is_managed, self.layers))

    def reading(self, module: Any) -> Any:
        """A hook or a module of the user's may change a layer in the middle of a call, so then it is read afresh."""
        return self.layers[module] if self.padding is None and module in self.layers else layer.read(module)
