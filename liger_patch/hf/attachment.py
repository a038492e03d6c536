"""How a replacement gets onto one module, and off it again.

The module's class becomes a subclass of the same name. Unlike a `forward` set on the instance, that survives
deepcopy, DataParallel's replicas and transformers' re-kernelizing, and it can be pickled.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from liger_patch.hf import hub_kernels
from liger_patch.hf.rebinding import callees

# A function from the stock class and some settings to the subclass's members, followed by those settings.
Recipe = tuple[Callable[..., dict[str, Any]], *tuple[Hashable, ...]]
_PLUMBING = ("torch.distributed.fsdp.", "accelerate.hooks")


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


def our_class(cls: Any) -> Any:
    return next(each for each in cls.__mro__ if "_liger_recipe" in vars(each))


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


def obstacle(module: nn.Module, expected: Any) -> str | None:
    """Why `module` cannot be taken for a plain instance of the class `expected`, or None if it can."""
    cls = stock_class(type(module))
    if not issubclass(cls, expected):
        return f"it is a {cls.__name__}"
    for name in ("forward", "_norm", "_apply_gate"):
        if unwrapped(getattr(cls, name, None)) is not unwrapped(getattr(expected, name, None)):
            return f"{cls.__name__} has its own {name}"
    plain = reaches_class_forward(module) or hub_kernels.runs_on(module)
    return None if plain else "its forward was replaced on the instance"


def reaches_class_forward(module: nn.Module) -> bool:
    """Whether calling `module` runs its class's `forward`. accelerate wraps it on the instance, in two ways."""
    own = _behind_trls_head(module.__dict__.get("_old_forward") or module.__dict__.get("forward"))
    if own is None or getattr(own, "__func__", None) is type(module).forward:
        return True
    return hasattr(getattr(module.__dict__.get("_original_forward"), "__func__", None), "_liger_reads_options")


def _behind_trls_head(forward: Any) -> Any:
    """TRL's trainers wrap a model's `forward`, and hand on every call that does not ask for their own loss head."""
    function = getattr(forward, "__func__", None)
    while getattr(function, "__globals__", {}).get("__name__", "").startswith("trl."):
        if (inner := inspect.getclosurevars(forward).nonlocals.get("original_forward")) is None:
            break
        forward, function = inner, getattr(inner, "__func__", None)
    return forward


def is_bare(module: nn.Module) -> bool:
    """Whether calling `module` does nothing but run its class's `forward`, so that a fused path may stand in for it."""
    return not ("forward" in module.__dict__ or is_hooked(module))


def is_hooked(module: nn.Module) -> bool:
    return bool(
        (module._forward_hooks and not all(map(_changes_no_value, module._forward_hooks.values())))
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def has_only_plumbing(module: nn.Module) -> bool:
    """Whether all that is hooked to `module` moves weights and tensors about, whatever their shape."""
    if is_bare(module):
        return True
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    hooks = [hook for kind in kinds for hook in getattr(module, kind).values()]
    hooks += [hook for kind in kinds for hook in getattr(torch_module, f"_global{kind}").values()]
    if "forward" in module.__dict__:
        hooks.append(module.__dict__.get("_hf_hook"))
    return all(_only_records(hook) or str(getattr(hook, "__module__", "")).startswith(_PLUMBING) for hook in hooks)


def _changes_no_value(hook: Any) -> bool:
    """With gradient checkpointing, transformers and PEFT hook the embedding to make its output require a gradient."""
    ask_for_gradients = getattr(hook, "__name__", "").startswith("make_inputs_require_grad")
    return _only_records(hook) or (ask_for_gradients and hook.__module__.startswith(("transformers.", "peft.")))


def _only_records(hook: Any) -> bool:
    """transformers' hooks for `output_attentions` and the like. They stay for good, and idle unless the call asks."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def linear_obstacle(name: str, module: Any) -> str | None:
    """Why a fused path cannot use this module's weight in place of calling it, or None if it can."""
    if type(module) is not nn.Linear:
        return f"{name} is a {type(module).__module__}.{type(module).__name__}"
    if not is_bare(module):
        return f"{name} is hooked"
    weight: Any = module._parameters.get("weight")
    if type(weight) not in (nn.Parameter, Tensor) or "bias" not in module._parameters or weight.is_meta:
        return f"the weight of {name} is sharded, quantised or not loaded"
    return None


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
    return _cached_subclass(stock, recipe, (stock.forward, *callees(stock.forward).values()))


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
    # transformers finds classes by name: in saved configs, device maps and its record of outputs.
    return type(
        stock.__name__, (stock,), members | {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    )


def _blank(stock: Any, recipe: Recipe) -> nn.Module:
    return object.__new__(_subclass(stock, recipe))
