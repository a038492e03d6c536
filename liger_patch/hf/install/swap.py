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

from liger_patch.hf.compat import hub_kernels
from liger_patch.hf.compat.classes import is_attached, stock_class, unwrapped
from liger_patch.hf.compat.provenance import CodeGuard
from liger_patch.hf.generate import sample
from liger_patch.hf.modules import (
    attention,
    classifier,
    decoder,
    delta,
    experts,
    head,
    layer,
    mlp,
    multimodal,
    norm,
    tower,
)
from liger_patch.log import warn_once

# A role -> a function from the stock class and some settings to the subclass's members.
MEMBERS: dict[str, Any] = {
    "head": lambda stock, *settings: head.members(stock, *settings) | sample.members(stock),
    "classifier": classifier.members,
    "multimodal": multimodal.members,
    "decoder": decoder.members,
    "layer": layer.members,
    "attention": attention.members,
    "rms_norm": norm.members,
    "mlp": mlp.members,
    "experts": experts.members,
    "router": experts.router_members,
    "delta": delta.members,
    "gated_norm": delta.gated_norm_members,
    "tower": tower.members,
    "tower_attention": tower.attention_members,
    "layer_norm": tower.layer_norm_members,
    "patch_embed": tower.patch_embedding_members,
}
# A role, followed by its settings. Pickles hold it, so the settings are plain values and a new one needs a default.
Recipe = tuple[str, *tuple[Hashable, ...]]
AT_UNPICKLING: list[Callable[[], None]] = []  # a pickle may bring a patched model into a process that never patched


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


def _set_class(module: nn.Module, cls: Any) -> None:
    old_forward = type(module).forward
    module.__class__ = cls
    for name in ("forward", "_old_forward"):  # bound methods that accelerate's hooks keep, or leave behind
        if getattr(vars(module).get(name), "__func__", None) is old_forward:
            vars(module)[name] = types.MethodType(cls.forward, module)


def _subclass(stock: Any, recipe: Recipe) -> Any:
    return _cached_subclass(stock, recipe, CodeGuard(stock).key)


@functools.cache
def _cached_subclass(stock: Any, recipe: Recipe, code_it_was_made_from: Hashable) -> Any:
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        detach(self)  # `type(model)(config)` is a second model, and so a stock one
        type(self).__init__(self, *args, **kwargs)

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return blank, (stock, recipe), self.__getstate__()

    role, *settings = recipe
    members = MEMBERS[role](stock, *settings) | {"__init__": functools.wraps(stock.__init__)(__init__)}
    members |= {"__reduce_ex__": __reduce_ex__, "_liger_recipe": recipe} | hub_kernels.MEMBERS
    code = CodeGuard(stock)
    if not hasattr(members["forward"], "_liger_reads_options"):  # the head's calls whichever `forward` stock has
        members["forward"] = _while_unchanged(members["forward"], code)
    # transformers finds classes by name: in saved configs, device maps and its record of outputs.
    members |= {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    cls: Any = type(stock.__name__, (stock,), members)
    cls._liger_forward, cls._liger_code = cls.forward, code
    return cls


def _while_unchanged(ours: Any, code: CodeGuard) -> Any:
    @functools.wraps(ours)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if code.holds():
            return ours(self, *args, **kwargs)
        warn_once(f"{code.cls.__name__} is left alone, as its code changed after patching; patch again")
        return unwrapped(code.cls.forward)(self, *args, **kwargs)

    return forward


def blank(stock: Any, recipe: Recipe) -> nn.Module:
    """What unpickling and `deepcopy` fill with a module's attributes."""
    for action in AT_UNPICKLING:
        action()
    return object.__new__(_subclass(stock, recipe))
