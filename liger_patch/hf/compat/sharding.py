"""FSDP and ZeRO-3, under which a weight is whole only while its unit is being called."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from liger_patch.hf.compat.inspection import has_only_framework_hooks


def is_managed(module: nn.Module) -> bool:
    return "_is_fsdp_managed_module" in vars(module)


def own_class(module: nn.Module) -> type:
    """The class that `module` had before `fully_shard` put one of its own on top."""
    cls = type(module)
    return cls.__bases__[-1] if hasattr(cls, "_get_fsdp_state") and cls.__name__.startswith("FSDP") else cls


def is_plain_unit(head: Any) -> bool:
    """Whether `head` is a linear layer that `fully_shard` was called on, alone or in a group, and nothing more."""
    sharded = type(head) is not nn.Linear and own_class(head) is nn.Linear
    return sharded and "forward" not in vars(head) and has_only_framework_hooks(head)


def output_dtype(unit: Any) -> Any:
    """What FSDP's policy casts the outputs of this unit to, if anything."""
    return unit._get_fsdp_state()._mp_policy.output_dtype if hasattr(unit, "_get_fsdp_state") else None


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
