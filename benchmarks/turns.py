"""Arms that warm up side by side, and are then timed one by one.

Compiling and warming up take most of a benchmark's time, and little of the GPU's. So each arm's process shares a file
lock while it warms up, and has the lock to itself from its first timed step until it exits. One that dies lets go too.
"""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from unittest import mock

VARIABLE = "LIGER_BENCHMARK_LOCK"
_lock: int | None = None  # a bare descriptor, as Python would close a file object before the process has let the GPU go


@contextlib.contextmanager
def shared() -> Iterator[None]:
    """The processes that start within it take turns."""
    with tempfile.NamedTemporaryFile() as file, mock.patch.dict(os.environ, {VARIABLE: file.name}):
        yield


def join() -> None:
    """Call it first in a process. It waits while another is being timed."""
    global _lock
    if VARIABLE in os.environ:
        _lock = os.open(os.environ[VARIABLE], os.O_RDWR)
        fcntl.flock(_lock, fcntl.LOCK_SH)


def take() -> None:
    """Wait until no other process is warming up or being timed."""
    if _lock is not None:
        fcntl.flock(_lock, fcntl.LOCK_EX)
