"""Faults planted in the kernels' launchers. The suite must fail on each, or it could not be trusted to pass."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from convergence.table import Scale
from liger_patch import kernels


@dataclass(frozen=True)
class Fault:
    family: str
    layout: str
    launchers: tuple[str, ...]  # under liger_patch.kernels
    change: Callable[[dict[str, Any], Scale], dict[str, Any]]  # from a launcher's arguments to the wrong ones


def _one_key_more(arguments: dict[str, Any], scale: Scale) -> dict[str, Any]:
    if arguments["ranges"] is None:
        return {}
    lo, hi = arguments["ranges"].unbind(2)
    return {"ranges": torch.stack([lo - (hi - lo == scale.window).int(), hi], 2)}


_ATTENTION = ("attention.forward", "attention.backward")
FAULTS = {
    "wrong sign in RoPE's backward": Fault("llama", "dense", ("rope.rotate",), lambda *_: {"backward": False}),
    "dropped softcap": Fault("gemma2", "packed", _ATTENTION, lambda *_: {"softcap": None}),
    "window off by one": Fault("gemma3_text", "dense", _ATTENTION, _one_key_more),
}


@contextlib.contextmanager
def planted(fault: Fault, scale: Scale) -> Iterator[None]:
    def spoilt(launcher: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            arguments = inspect.signature(launcher).bind(*args).arguments
            return launcher(*(arguments | fault.change(arguments, scale)).values())

        return call

    with contextlib.ExitStack() as stack:
        for path in fault.launchers:
            module, name = getattr(kernels, path.split(".")[0]), path.split(".")[1]
            stack.enter_context(mock.patch.object(module, name, spoilt(getattr(module, name))))
        yield
