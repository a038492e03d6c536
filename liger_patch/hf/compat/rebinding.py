"""transformers' own code, run with our functions under some of its global names."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch


def rebind(function: Any, names: dict[str, Any]) -> Callable[..., Any]:
    """A twin of `function` with a private copy of its globals. Decorators are rebuilt around the twin."""
    if (earlier := vars(function).get("_liger_names")) and function.__code__ is function.__wrapped__.__code__:
        return rebind(function.__wrapped__, earlier | names)
    inner, scope, closure = getattr(function, "__wrapped__", None), function.__globals__, function.__closure__
    if inner is None:
        # Without `__name__`, torch.compile guards on this copy and not on the module that it came from.
        scope = {key: value for key, value in (scope | names).items() if key != "__name__"}
    elif any(cell.cell_contents is inner for cell in closure or ()):
        twin_cell = types.CellType(rebind(inner, names))
        closure = tuple(twin_cell if cell.cell_contents is inner else cell for cell in closure)
    else:
        raise TypeError(f"cannot see through a decorator on {function.__qualname__}")
    twin = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(functools.update_wrapper(twin, function))["_liger_names"] = names
    return twin


def with_softmax(function: Any, softmax: Callable[..., Any]) -> Callable[..., Any]:
    """A twin of `function` that finds `softmax` in place of `torch.nn.functional`'s, by whichever path."""
    functional = types.SimpleNamespace(**vars(torch.nn.functional) | {"softmax": softmax})
    nn = types.SimpleNamespace(**vars(torch.nn) | {"functional": functional})
    return rebind(function, {"F": functional, "nn": nn, "torch": types.SimpleNamespace(**vars(torch) | {"nn": nn})})
