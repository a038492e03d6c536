"""The graphs and caches that a decoder keeps between calls. They are not on it, where copies would find them."""

from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

replayers: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()  # for training
steppers: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()  # for generate()


def release(decoder: nn.Module, training: bool = True, generation: bool = True) -> None:
    """Give their memory back. A call that is using them holds on until it ends."""
    if training and decoder in replayers:
        replayers[decoder].release()
    if generation:
        steppers.pop(decoder, None)
