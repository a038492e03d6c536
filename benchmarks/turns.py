"""Arms that warm up side by side, and are then timed one by one.

Compiling and warming up take most of a benchmark's time, and little of the GPU's. So each arm's process shares a file
lock while it warms up, and has the lock to itself from its first timed step until it exits. One that dies lets go too.
"""

import fcntl
import tempfile
from pathlib import Path
from typing import IO

_lock: IO[str] | None = None


def join() -> None:
    """Call it first in a process. It waits while another is being timed."""
    global _lock
    _lock = Path(tempfile.gettempdir(), "liger-benchmark.lock").open("w")  # noqa: SIM115 (held until exit)
    fcntl.flock(_lock, fcntl.LOCK_SH)


def take() -> None:
    """Wait until no other process is warming up or being timed."""
    if _lock is not None:
        fcntl.flock(_lock, fcntl.LOCK_EX)
