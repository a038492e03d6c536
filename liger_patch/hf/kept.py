"""The graphs and caches that a decoder keeps between calls. They are not on it, where copies would find them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

replayers: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()  # for training
steppers: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()  # for generate()


@contextlib.contextmanager
def borrowed(decoder: nn.Module, make: Callable[[], Any]) -> Iterator[Any]:
    """The decoder's stepper, or a new one while another thread has it. One that met an error is not given back."""
    shelf = steppers.setdefault(decoder, {})
    stepper = shelf.pop("idle", None) or make()
    try:
        yield stepper
    except BaseException:
        stepper.reset()  # the traceback holds on to it, and a retry needs the memory
        raise
    stepper.rest()
    shelf["idle"] = stepper


def release(decoder: nn.Module, training: bool = True, generation: bool = True) -> None:
    """Give their memory back. A call that is using them holds on until it ends."""
    if training and decoder in replayers:
        replayers[decoder].release()
    if generation:
        steppers.pop(decoder, None)
