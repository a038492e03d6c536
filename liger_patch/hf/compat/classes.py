"""Telling our subclasses, which `install.swap` puts onto modules, from the stock classes below them."""

import functools
import inspect
from typing import Any

from torch import nn


def is_attached(module: nn.Module) -> bool:
    return hasattr(type(module), "_liger_recipe")


def role_of(module: nn.Module) -> str | None:
    """Which replacement is on it: a key of `install.swap.MEMBERS`."""
    return getattr(type(module), "_liger_recipe", (None,))[0]


def runs_ours(module: Any) -> bool:
    """Whether its class's `forward` is our replacement, and the code that this stands in for is what it was."""
    cls = type(module)
    if (ours := getattr(cls, "_liger_forward", None)) is None:
        return False
    return (cls.forward is ours or unwrapped(cls.forward) is unwrapped(ours)) and cls._liger_code.holds()


def stock_class(cls: Any) -> Any:
    if "_liger_recipe" in vars(cls):
        return cls.__base__
    if hasattr(cls, "_liger_recipe"):  # FSDP, for one, puts a class of its own on top of ours
        members = {name: value for name, value in vars(cls).items() if name != "forward" or _has_own_forward(cls)}
        return type(cls.__name__, tuple(map(stock_class, cls.__bases__)), members)
    return cls


def _has_own_forward(cls: Any) -> bool:
    return unwrapped(cls.forward) is not unwrapped(super(cls, cls).forward)


def unwrapped(method: Any) -> Any:
    """Less the checkpointing wrapper that newer transformers gives every subclass of a decoder layer."""
    while getattr(getattr(method, "__code__", None), "co_name", None) == "forward_with_checkpointing":
        method = method.__wrapped__
    return method


def as_forward_of(stock: Any, forward: Any) -> Any:
    """For a model's `forward`, which accelerate's autocast wrapper keeps for good, and so must stay right by itself."""
    functools.update_wrapper(forward, stock.forward)
    del forward.__wrapped__  # accelerate undoes its wrapper by following that, and must stop here
    vars(forward).update(__signature__=inspect.signature(stock.forward), _liger_reads_options=True)
    return forward


def shallow_copy(module: nn.Module, cls: Any = None, **changes: Any) -> Any:
    """For one call, with other attributes, so that the module itself holds no state of the call."""
    copy = object.__new__(cls or type(module))
    copy.__dict__.update(module.__dict__, **changes)
    return copy


def stock_copy(module: Any) -> Any:
    """`module` with stock's classes all the way down, on the same tensors and settings."""
    children = {name: None if child is None else stock_copy(child) for name, child in module._modules.items()}
    if not is_attached(module) and all(child is module._modules[name] for name, child in children.items()):
        return module
    return shallow_copy(module, stock_class(type(module)), _modules=children)
