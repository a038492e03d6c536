"""Which implementation of an op serves a call, and why."""

import contextlib
import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from liger_patch import hardware, toolchain
from liger_patch.log import warn_once

BACKENDS = ("auto", "triton", "interpret", "torch")
TRITON_HARDWARE = {"nvidia": 80, "amd": 0}


@dataclass(frozen=True)
class Implementation:
    """One way to compute `op`. `function` has the signature of the op's twin in `liger_patch.reference`."""

    op: str
    name: str
    function: Callable[..., Any]
    _: KW_ONLY
    priority: int  # the highest that fits wins: the references have 0, our kernels 20
    hardware: Mapping[str, int] | None = None  # vendor -> oldest architecture; None for any
    dtypes: Collection[torch.dtype] | None = None  # None for any
    handles: Collection[str] | None = ()  # the traits of a call that it can serve; None for all


_table: dict[str, dict[str, Implementation]] = {}
_pinned: dict[str, str] = {}
_choices: dict[tuple[Any, ...], Any] = {}
_thread = threading.local()


def register(implementation: Implementation) -> None:
    """Add an implementation of one of the library's ops."""
    op, name = implementation.op, implementation.name
    if name == "torch":  # an op comes into being with its reference
        _table.setdefault(op, {})
    if name in _entries(op):
        raise ValueError(f"register: {op} already has an implementation named {name!r}")
    _table[op][name] = implementation
    _choices.clear()


def implementations(op: str | None = None) -> list[Implementation]:
    """Everything registered for `op`, or for every op, highest priority first."""
    ops = _table if op is None else [op]
    return [each for op in ops for each in sorted(_entries(op).values(), key=lambda each: -each.priority)]


def pin(op: str, name: str | None) -> None:
    """Use only `name` for `op`, so that a call it cannot serve raises. `None` lifts the pin."""
    entries = _entries(op)
    if name is None:
        _pinned.pop(op, None)
    elif name in entries:
        _pinned[op] = name
    else:
        raise ValueError(f"pin: {op} has no implementation named {name!r}; it has {', '.join(entries)}")
    _choices.clear()


@dataclass(frozen=True)
class Choice:
    op: str
    name: str | None  # None where nothing can serve the call
    passed_over: Mapping[str, str]  # name -> reason, for everything of higher priority

    def __str__(self) -> str:
        reasons = "; ".join(f"{name} {reason}" for name, reason in self.passed_over.items())
        return (self.name or "nothing") + (f" ({reasons})" if reasons else "")


def explain(op: str, device: torch.device | str, dtype: torch.dtype, traits: Collection[str] = ()) -> Choice:
    """What such a call would get, and what was passed over for it."""
    passed_over: dict[str, str] = {}
    for each in implementations(op):
        reason = _refusal(each, hardware.of(torch.device(device)), dtype, traits)
        if reason is None:
            return Choice(op, each.name, passed_over)
        passed_over[each.name] = reason
    return Choice(op, None, passed_over)


def choose(op: str, device: torch.device, dtype: torch.dtype, traits: tuple[str, ...] = ()) -> Callable[..., Any]:
    return _table[op][chosen_name(op, device, dtype, traits)].function


def all_on_triton(ops: tuple[str, ...], device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a plain call of each of `ops` goes to our kernel, so that a fused path may launch them directly."""
    if wants_references():
        return False
    key = (ops, device, dtype, backend(), hardware.pretended)
    if key not in _choices:
        _choices[key] = all(explain(op, device, dtype).name == "triton" for op in ops)
    return _choices[key]


def all_on_torch(ops: tuple[str, ...], device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the machine has nothing for these ops but the plain torch that comes with the library."""
    if wants_references() or _pinned or backend() != "auto":
        return False
    return all(chosen_name(op, device, dtype, ()) in ("torch", "torch_sdpa") for op in ops)


def runs_triton(device: torch.device) -> bool:
    """Whether a kernel that belongs to no op, such as the optimizer's, may be launched on `device`."""
    any_kernel = Implementation("", "triton", print, priority=20, hardware=TRITON_HARDWARE)
    return backend() != "torch" and _wrong_hardware(any_kernel, hardware.of(device)) is None


def wants_references() -> bool:
    """torch.jit.trace would not see a launch."""
    return getattr(_thread, "references_only", False) or torch.jit.is_tracing()


@contextlib.contextmanager
def references_only() -> Iterator[None]:
    """Run this thread's calls on the references, whatever the backend and the pins."""
    _thread.references_only = True
    try:
        yield
    finally:
        _thread.references_only = False


@torch.compiler.assume_constant_result
def chosen_name(op: str, device: torch.device, dtype: torch.dtype, traits: tuple[str, ...]) -> str:
    if wants_references():
        return "torch"
    key = (op, device, dtype, traits, backend(), hardware.pretended)
    if key not in _choices:
        choice = explain(op, device, dtype, traits)
        if choice.name is None:
            raise RuntimeError(f"{op}: this call can be served by {choice}")
        if backend() != "torch" and op not in _pinned and "triton" in choice.passed_over:
            absent = _wrong_hardware(_table[op]["triton"], hardware.of(device))
            warn_once(f"running on plain torch: Triton {absent}" if absent else f"{op} runs on {choice}")
        _choices[key] = choice.name
    return _choices[key]


def backend() -> str:
    name = os.environ.get("LIGER_PATCH_BACKEND") or "auto"
    if name not in BACKENDS:
        raise ValueError(f"LIGER_PATCH_BACKEND is {name!r}; expected one of {', '.join(BACKENDS)}")
    return name


def _entries(op: str) -> dict[str, Implementation]:
    if op not in _table:
        raise ValueError(f"there is no op named {op!r}; the ops are {', '.join(_table)}")
    return _table[op]


def _refusal(each: Implementation, on: hardware.Hardware, dtype: torch.dtype, traits: Collection[str]) -> str | None:
    if each.op in _pinned:
        if each.name != _pinned[each.op]:
            return f"is ruled out by the pin on {_pinned[each.op]}"
    elif backend() in ("triton", "torch") and each.name != backend():
        return f"is ruled out by LIGER_PATCH_BACKEND={backend()}"
    if reason := _wrong_hardware(each, on):
        return reason
    if each.dtypes is not None and dtype not in each.dtypes:
        return f"does not take {dtype}"
    if each.handles is not None and (extra := set(traits) - set(each.handles)):
        return f"does not handle: {', '.join(sorted(extra))}"
    return None


def _wrong_hardware(each: Implementation, on: hardware.Hardware) -> str | None:
    if each.name == "triton":
        if hardware.TRITON_PROBLEM:
            return hardware.TRITON_PROBLEM
        if on.vendor == "cpu" and backend() == "interpret":
            return None
    if each.hardware is not None and on.arch < each.hardware.get(on.vendor, on.arch + 1):
        return f"does not run on {on}"
    # Whoever insists on Triton may have a cache that holds all it would build.
    return toolchain.lack() if each.name == "triton" and backend() == "auto" else None
