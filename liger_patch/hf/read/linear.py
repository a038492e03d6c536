"""A linear layer, plain or under PEFT's LoRA."""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from liger_patch.engine.linear import Dense, Group, Linear, LoRA
from liger_patch.engine.run import Unsupported
from liger_patch.hf.compat.inspection import parameters_of
from liger_patch.hf.read.module import Reader, require_plain

_verdicts: dict[Any, str | None] = {}


def group(reader: Reader, name: str, owner: nn.Module, *children: str) -> Group:
    return Group(tuple(linear(reader, f"{name}.{child}", owner._modules.get(child)) for child in children))


def linear(reader: Reader, name: str, module: Any) -> Linear | LoRA:
    """What `module` computes as things stand."""
    if module is None:
        raise Unsupported(f"it has no {name}")
    return _lora(reader, name, module) if is_lora(module) else _base(reader, name, module)


def dense(reader: Reader, name: str, module: Any) -> Dense:
    require_plain(name, module, nn.Linear)
    unbiased = parameters_of(module).get("bias") is None and module.bias is None
    return Dense(reader.tensor(name, module, "weight"), None if unbiased else reader.tensor(name, module, "bias"))


# The full name of a class -> its reader.
READERS: dict[str, Callable[[Reader, str, Any], Linear]] = {"torch.nn.modules.linear.Linear": dense}


def _base(reader: Reader, name: str, module: Any) -> Linear:
    if (kind := f"{type(module).__module__}.{type(module).__name__}") not in READERS:
        raise Unsupported(f"{name} is a {kind}")
    return READERS[kind](reader, name, module)


def is_lora(module: nn.Module) -> bool:
    peft = sys.modules.get("peft.tuners.lora.layer")  # never imported here: a model that has an adapter has done so
    return peft is not None and type(module) is peft.Linear


def _lora(reader: Reader, name: str, module: Any) -> Linear | LoRA:
    if not reader.fuses_lora:
        raise SwitchedOff(f"{name} has an adapter, and lora=False")
    require_plain(name, module, type(module))
    children = module._modules
    base = _base(reader, name, children["base_layer"])
    active = [key for key in module.active_adapters if key in children["lora_A"]._modules]
    if module.disable_adapters and module.merged:
        raise Unsupported(f"{name} has yet to unmerge its disabled adapter")
    if module.disable_adapters or module.merged or not active:
        return base
    if len(active) > 1:
        raise Unsupported(f"{name} has several active adapters", "activate one, or merge the others")
    if (key := active[0]) in module.lora_variant:
        raise Unsupported(f"{name} is a {type(module.lora_variant[key]).__name__}", "use plain LoRA")
    a, b = (dense(reader, f"{name}.{kind}", children[kind]._modules[key]) for kind in ("lora_A", "lora_B"))
    scale = module.scaling[key]
    if a.bias or b.bias or type(scale) not in (int, float) or not scale:
        raise Unsupported(f"the adapter of {name} has a bias, or a scale that is zero or not a plain number")
    share = dropout_share(f"{name}.lora_dropout", children["lora_dropout"]._modules[key])
    if (forward := type(module).forward) not in _verdicts:
        _verdicts[forward] = _fault(module, key)
    if fault := _verdicts[forward]:
        raise Unsupported(fault)
    return LoRA(base, a.weight, b.weight, float(scale), share)


class SwitchedOff(Unsupported):
    """An option rules it out."""


def dropout_share(name: str, module: Any) -> float:
    require_plain(name, module, nn.Identity, nn.Dropout)
    return float(module.p) if type(module) is nn.Dropout and module.training else 0.0


def _fault(module: Any, key: str) -> str | None:
    """Compare PEFT's own code, run on a tiny copy of `module`, with the formula that we fuse."""
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    x, weight, a, b = draw(3, 4), draw(5, 4), draw(2, 4), draw(5, 2)

    def with_weight(matrix: Tensor) -> nn.Module:
        made = nn.Linear(matrix.shape[1], matrix.shape[0], bias=False, device="meta")
        made.weight = nn.Parameter(matrix, requires_grad=False)
        return made

    # A tanh stands in for the dropout, to show where that is applied.
    parts = {"lora_A": with_weight(a), "lora_B": with_weight(b), "lora_dropout": nn.Tanh()}
    children = {kind: nn.ModuleDict({key: part}) for kind, part in parts.items()} | {"base_layer": with_weight(weight)}
    tiny = copy.copy(module)
    vars(tiny).update(_modules=module._modules | children, scaling={key: 0.7})
    try:
        with torch.autocast("cpu", enabled=False):
            expected = x @ weight.T + 0.7 * x.tanh() @ a.T @ b.T
            same = torch.allclose(type(module).forward(tiny, x), expected, rtol=1e-4, atol=1e-4)
    except Exception as error:
        return f"the check of PEFT's LoRA raised {type(error).__name__}: {error}"
    return None if same else "PEFT's LoRA differs from the formula that we fuse"
