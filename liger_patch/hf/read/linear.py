"""A linear layer: plain or quantised, and perhaps under an adapter."""

from collections.abc import Callable
from typing import Any

from torch import nn

from liger_patch.engine.linear import Dense, Group, Linear, LoRA
from liger_patch.engine.run import Unsupported
from liger_patch.hf.read import adapters, four_bit, fp8
from liger_patch.hf.read.module import Reader, full_name, require_plain, saved_copy


def group(reader: Reader, name: str, owner: nn.Module, *children: str) -> Group:
    plain = plain_group(reader, name, owner, *children)
    return fp8.group(reader, plain, owner, children) if reader.fp8 else plain


def plain_group(reader: Reader, name: str, owner: nn.Module, *children: str) -> Group:
    """One that is never in FP8."""
    return Group(tuple(linear(reader, f"{name}.{child}", owner._modules.get(child)) for child in children))


def linear(reader: Reader, name: str, module: Any) -> Linear | LoRA:
    """What `module` computes as things stand."""
    if module is None:
        raise Unsupported(f"it has no {name}")
    if adapters.is_lora(module := saved_copy(name, module)):
        return adapters.adapted(reader, name, module, _base(reader, name, module._modules["base_layer"]))
    return _base(reader, name, module)


def dense(reader: Reader, name: str, module: Any) -> Dense:
    require_plain(name, module, nn.Linear)
    return Dense(reader.tensor(name, module, "weight"), reader.bias(name, module))


# The full name of a class -> its reader.
READERS: dict[str, Callable[[Reader, str, Any], Linear]] = {
    "torch.nn.modules.linear.Linear": dense,
    "bitsandbytes.nn.modules.Linear4bit": four_bit.linear,
    "bitsandbytes.nn.modules.LinearNF4": four_bit.linear,
    "bitsandbytes.nn.modules.LinearFP4": four_bit.linear,
}


def _base(reader: Reader, name: str, module: Any) -> Linear:
    if (kind := full_name(module)) not in READERS:
        raise Unsupported(f"{name} is a {kind}")
    return READERS[kind](reader, name, module)
