"""Warnings that are worth hearing once."""

import contextlib
import logging
import threading
from collections.abc import Iterator

import torch

_said: set[str] = set()
_thread = threading.local()


def warn_once(message: str) -> None:
    if not torch.compiler.is_compiling() and message not in _said and not getattr(_thread, "quiet", False):
        _said.add(message)
        logging.getLogger("liger_patch").warning("liger_patch: %s", message)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """For work on a model that is not the user's."""
    _thread.quiet = True
    try:
        yield
    finally:
        _thread.quiet = False
