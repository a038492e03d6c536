"""How many bytes can still be allocated, on a GPU and on the host."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import torch

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# For each version of cgroups: the files with the limit and the usage, and how its statistics' names start.
_UNIFIED, _LEGACY = ("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def on_device(device: torch.device) -> tuple[int, int]:
    """The free bytes, and the size of the device. Of torch's cache, only what can serve any size counts as free."""
    if device.type != "cuda":
        return (free := on_host() or 0), free
    (free, total), statistics = torch.cuda.mem_get_info(device), torch.cuda.memory_stats(device)
    reserved, active, split = (
        statistics[f"{name}_bytes.all.current"] for name in ("reserved", "active", "inactive_split")
    )
    allowed = total
    if torch.cuda.get_allocator_backend() == "native":
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        split += _remembered_idle(device.index, reserved)
    return min(free, allowed - reserved) + reserved - active - split, allowed


def idle_in_pools(index: int | None = None) -> int:
    """What CUDA graphs hold, on one GPU or on all. torch counts no activation of a graph once it is captured."""
    segments = (each for each in torch.cuda.memory_snapshot() if index is None or each["device"] == index)
    return sum(each["total_size"] - each["allocated_size"] for each in segments if any(each["segment_pool_id"]))


@functools.lru_cache(maxsize=16)
def _remembered_idle(index: int, reserved: int) -> int:
    """A snapshot is slow, so it serves until `reserved` changes."""
    return idle_in_pools(index)


def on_host() -> int | None:
    """Within the limits of this process's cgroups, as in a container. None where the system does not tell."""
    found = []
    with contextlib.suppress(OSError, KeyError, ValueError):
        found.append(_table(PROC / "meminfo")["MemAvailable:"] * 1024)
    for folder, (limit, usage, prefix) in _cgroups():
        with contextlib.suppress(OSError, ValueError):  # no such controller, or a limit of "max"
            found.append(int((folder / limit).read_text()) - int((folder / usage).read_text()))
            statistics = _table(folder / "memory.stat")  # the usage counts cached files, which would make way
            found[-1] += sum(statistics.get(prefix + name, 0) for name in ("active_file", "inactive_file"))
    return min(found, default=None)


def _cgroups() -> Iterator[tuple[Path, tuple[str, str, str]]]:
    """The process's own, and those above them."""
    with contextlib.suppress(OSError):
        for line in (PROC / "self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                own = Path(name.lstrip("/"))
                for path in (own, *own.parents):
                    yield CGROUPS / controllers / path, _LEGACY if controllers else _UNIFIED


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
