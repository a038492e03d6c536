"""Whose code a class runs, and whether that has changed. A replacement is only right for the code it stands in for."""

import inspect
import sys
import types
from typing import Any

from torch import nn

_LIBRARIES = ("transformers", "torch", "kernels")


def callees(function: Any) -> dict[str, Any]:
    """The global functions that `function` calls, by name, and those that its neighbours among them call."""
    scope, pending = (function := undecorated(function)).__globals__, [function.__code__]
    found: dict[str, Any] = {}
    for code in pending:
        pending += [each for each in code.co_consts if isinstance(each, types.CodeType)]  # lambdas
        for name in code.co_names:
            if name not in found and callable(value := scope.get(name)):
                found[name] = value
                if getattr(inner := undecorated(value), "__globals__", None) is scope:
                    pending.append(inner.__code__)
    return found


def undecorated(function: Any) -> Any:
    if isinstance(function, nn.Module):  # as the `kernels` package makes it
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def reads(cls: Any, attribute: str) -> bool:
    return attribute in inspect.unwrap(cls.forward).__code__.co_names


def home_of(function: Any) -> str:
    """The module in which it was written. `__module__` is often copied."""
    return getattr(function, "__globals__", {}).get("__name__") or type(function).__module__


def is_foreign(function: Any) -> bool:
    """Whether it, or a wrapper around it, was written outside torch and transformers."""
    function = undecorated(function) if isinstance(function, nn.Module) else function
    while function is not None:
        home, function = home_of(function).partition(".")[0], getattr(function, "__wrapped__", None)
        if home not in _LIBRARIES and (function is None or home not in sys.stdlib_module_names):  # such as a cache
            return True
    return False


def own_forward(cls: Any) -> Any:
    """The `forward` of one of torch's or transformers' classes, or None if someone has replaced it."""
    return None if is_foreign(cls.forward) else cls.forward


class CodeGuard:
    """A class's `forward` and its callees as they are now."""

    def __init__(self, cls: Any) -> None:
        self.cls, self.forward, self.norm = cls, cls.forward, getattr(cls, "_norm", None)
        self.scope, self.callees = inspect.unwrap(cls.forward).__globals__, tuple(callees(cls.forward).items())
        self.key = (cls, self.forward, self.norm, self.callees)

    def holds(self) -> bool:
        """This runs for each module at every call."""
        if self.cls.forward is not self.forward or (self.norm is not None and self.cls._norm is not self.norm):
            return False
        for name, value in self.callees:  # noqa: SIM110
            if self.scope[name] is not value:
                return False
        return True
