"""How a replacement gets onto one module, and off it again.

The module's class becomes a subclass of the same name. Unlike a `forward` set on the instance, that survives
deepcopy, DataParallel's replicas and transformers' re-kernelizing, and it can be pickled.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from torch import nn

from liger_patch.hf import hub_kernels
from liger_patch.hf.provenance import Snapshot
from liger_patch.log import warn_once

# A function from the stock class and some settings to the subclass's members, followed by those settings.
Recipe = tuple[Callable[..., dict[str, Any]], *tuple[Hashable, ...]]


def attach(module: nn.Module, recipe: Recipe) -> None:
    hub_kernels.take_off(module)
    _set_class(module, _subclass(stock_class(type(module)), recipe))


def detach(module: nn.Module) -> None:
    if is_attached(module):
        _set_class(module, stock_class(type(module)))


@contextlib.contextmanager
def all_or_nothing(models: Iterable[nn.Module]) -> Iterator[None]:
    """If the block raises, or is interrupted, every module gets its class and its attributes back."""
    before = [(module, type(module), dict(vars(module))) for model in models for module in model.modules()]
    try:
        yield
    except BaseException:
        for module, cls, attributes in before:
            module.__class__ = cls
            vars(module).clear()
            vars(module).update(attributes)
        raise


def is_attached(module: nn.Module) -> bool:
    return hasattr(type(module), "_liger_recipe")


def runs_ours(module: Any) -> bool:
    """Whether its class's `forward` is our replacement, and the code that this stands in for is what it was."""
    cls = type(module)
    if (ours := getattr(cls, "_liger_forward", None)) is None:
        return False
    return (cls.forward is ours or unwrapped(cls.forward) is unwrapped(ours)) and cls._liger_snapshot.holds()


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


def twin_of(module: nn.Module, cls: Any = None, **changes: Any) -> Any:
    """A shallow copy for one call, with other attributes, so that the module itself holds no state of the call."""
    twin = object.__new__(cls or type(module))
    twin.__dict__.update(module.__dict__, **changes)
    return twin


def _set_class(module: nn.Module, cls: Any) -> None:
    old_forward = type(module).forward
    module.__class__ = cls
    for name in ("forward", "_old_forward"):  # bound methods that accelerate's hooks keep, or leave behind
        if getattr(vars(module).get(name), "__func__", None) is old_forward:
            vars(module)[name] = types.MethodType(cls.forward, module)


def _subclass(stock: Any, recipe: Recipe) -> Any:
    return _cached_subclass(stock, recipe, Snapshot(stock).key)


@functools.cache
def _cached_subclass(stock: Any, recipe: Recipe, code_it_was_made_from: Hashable) -> Any:
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        detach(self)  # `type(model)(config)` is a second model, and so a stock one
        type(self).__init__(self, *args, **kwargs)

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (stock, recipe), self.__getstate__()

    build, *settings = recipe
    members = build(stock, *settings) | {"__init__": functools.wraps(stock.__init__)(__init__)}
    members |= {"__reduce_ex__": __reduce_ex__, "_liger_recipe": recipe} | hub_kernels.MEMBERS
    snapshot = Snapshot(stock)
    if not hasattr(members["forward"], "_liger_reads_options"):  # the head's calls whichever `forward` stock has
        members["forward"] = _while_unchanged(members["forward"], snapshot)
    # transformers finds classes by name: in saved configs, device maps and its record of outputs.
    members |= {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    cls: Any = type(stock.__name__, (stock,), members)
    cls._liger_forward, cls._liger_snapshot = cls.forward, snapshot
    return cls


def _while_unchanged(ours: Any, snapshot: Snapshot) -> Any:
    @functools.wraps(ours)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if snapshot.holds():
            return ours(self, *args, **kwargs)
        warn_once(f"{snapshot.cls.__name__} is left alone, as its code changed after patching; patch again")
        return unwrapped(snapshot.cls.forward)(self, *args, **kwargs)

    return forward


def _blank(stock: Any, recipe: Recipe) -> nn.Module:
    return object.__new__(_subclass(stock, recipe))
