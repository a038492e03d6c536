"""FSDP and ZeRO-3, under which a weight is whole only while its unit is being called."""

import contextlib
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from liger_patch.hf.attachment import twin_of
from liger_patch.hf.inspection import has_only_plumbing, linear_obstacle
from liger_patch.hf.lazy_logits import defer
from liger_patch.log import warn_once
from liger_patch.ops._dispatch import autocast_dtype


def is_managed(module: nn.Module) -> bool:
    return "_is_fsdp_managed_module" in vars(module)


def own_class(module: nn.Module) -> type:
    """The class that `module` had before `fully_shard` put one of its own on top."""
    cls = type(module)
    return cls.__bases__[-1] if hasattr(cls, "_get_fsdp_state") and cls.__name__.startswith("FSDP") else cls


def is_plain_unit(head: Any) -> bool:
    """Whether `head` is a linear layer that `fully_shard` was called on, alone or in a group, and nothing more."""
    sharded = type(head) is not nn.Linear and own_class(head) is nn.Linear
    return sharded and "forward" not in vars(head) and has_only_plumbing(head)


def defer_gathered(head: Any, hidden: Tensor) -> Tensor:
    """`defer`, from a copy of the weights: FSDP may free its own before the loss is taken or the logits are read.

    The head is called, so that FSDP gathers its weights and sees its unit finish. FSDP waits for a gradient on what the
    call returns, and the fused loss gives none to the logits; so the call returns their factors.
    """

    def factors(x: Tensor) -> Any:
        if reason := _gathered_obstacle(head, x):
            warn_once(f"the loss is not fused with the head: {reason}")
            return nn.Linear.forward(head, x)
        return x.clone(), head.weight.clone(), None if head.bias is None else head.bias.clone()

    found = twin_of(head, forward=factors)(hidden)
    return found if isinstance(found, Tensor) else defer(SimpleNamespace(weight=found[1], bias=found[2]), found[0])


def _gathered_obstacle(head: Any, x: Tensor) -> str | None:
    cast = head._get_fsdp_state()._mp_policy.output_dtype if type(head) is not nn.Linear else None
    if cast not in (None, autocast_dtype(x)):
        return f"FSDP's policy casts the logits to {cast}"
    return linear_obstacle("lm_head", twin_of(head, nn.Linear, _forward_hooks={}, _forward_pre_hooks={}))


def as_gathered(module: Any) -> Any:
    """A twin of `module` whose weights look as they will when it is called, to judge it by. They hold no values."""
    if not any(map(is_managed, module.modules())):
        return module
    children = {name: child if child is None else as_gathered(child) for name, child in module._modules.items()}
    parameters = {
        name: nn.Parameter(x.to_local().new_empty(()).expand(x.shape), False) if hasattr(x, "to_local") else x
        for name, x in module._parameters.items()
    }
    return twin_of(module, _modules=children, _parameters=parameters)


@contextlib.contextmanager
def outside_zero_init() -> Iterator[None]:
    """While a model loads under ZeRO-3, DeepSpeed partitions every module that is built, whoever builds it."""
    zero = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    if zero is None:
        yield
        return
    zero.shutdown_init_context()
    try:
        yield
    finally:
        zero.restore_init_context()
