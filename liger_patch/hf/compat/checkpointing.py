"""The function that transformers keeps on a layer to checkpoint it."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

FUNCTION = "_gradient_checkpointing_func"


def is_plain(function: Any) -> bool:
    plain = type(function) is functools.partial and function.func is checkpoint and not function.args
    return plain and function.keywords.keys() <= {"use_reentrant", "preserve_rng_state"}


@contextlib.contextmanager
def without_reentry(layers: Iterable[nn.Module]) -> Iterator[None]:
    """A reentrant checkpoint gives a gradient to what a layer returns, and none to what leaves it in another way."""
    given = {each: vars(each)[FUNCTION] for each in layers if _is_reentrant(vars(each).get(FUNCTION))}
    try:
        for layer, function in given.items():
            vars(layer)[FUNCTION] = functools.partial(function, use_reentrant=False)
        yield
    finally:
        for layer, function in given.items():
            vars(layer)[FUNCTION] = function


def _is_reentrant(function: Any) -> bool:
    return is_plain(function) and function.keywords.get("use_reentrant") is not False
