"""PEFT's LoRA and DoRA. PEFT is never imported here: a model that has an adapter has done so."""

import copy
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from liger_patch.engine.linear import DoRA, Linear, LoRA
from liger_patch.engine.run import Unsupported
from liger_patch.hf.read.module import Reader, dropout_share, full_name, require_plain

_CLASSES = ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit")
PARAMETER_WRAPPER = "peft.tuners.lora.layer.ParamWrapper"
_DORA = "peft.tuners.lora.variants.DoraLinearVariant"
_verdicts: dict[Any, str | None] = {}


class SwitchedOff(Unsupported):
    """An option or the config rules it out, which is no cause for a warning."""


def is_lora(module: nn.Module) -> bool:
    return full_name(module) in _CLASSES


def is_any_lora(module: nn.Module) -> bool:
    return full_name(module) in (*_CLASSES, PARAMETER_WRAPPER)


def count(tensors: Iterable[str]) -> int:
    """How many adapters a description has, by the names of its tensors."""
    return sum(name.endswith(".lora_A.weight") for name in tensors)


def active_adapter(reader: Reader, name: str, module: Any) -> str | None:
    """The key of the one adapter that a call of PEFT's `module` would apply, or None if it would apply none."""
    if not reader.fuses_lora:
        raise SwitchedOff(f"{name} has an adapter, and lora=False")
    require_plain(name, module, type(module))
    active = [key for key in module.active_adapters if key in module._modules["lora_A"]._modules]
    if module.disable_adapters and module.merged:
        raise Unsupported(f"{name} has yet to unmerge its disabled adapter")
    if module.disable_adapters or module.merged or not active:
        return None
    if len(active) > 1:
        raise Unsupported(f"{name} has several active adapters", "activate one, or merge the others")
    return active[0]


def factors(reader: Reader, name: str, module: Any, key: str) -> tuple[str, str, float]:
    """The names of A and of B, and the scale."""
    a, b = (_matrix(reader, f"{name}.{kind}", module._modules[kind]._modules[key]) for kind in ("lora_A", "lora_B"))
    if type(scale := module.scaling[key]) not in (int, float) or not scale:
        raise Unsupported(f"the adapter of {name} has a scale that is zero or not a plain number")
    return a, b, float(scale)


def adapted(reader: Reader, name: str, module: Any, base: Linear) -> Linear | LoRA:
    if (key := active_adapter(reader, name, module)) is None:
        return base
    if (variant := module.lora_variant.get(key)) is not None and full_name(variant) != _DORA:
        raise Unsupported(f"{name} is a {type(variant).__name__}", "use plain LoRA or DoRA")
    children, (a, b, scale) = module._modules, factors(reader, name, module, key)
    share = dropout_share(f"{name}.lora_dropout", children["lora_dropout"]._modules[key])
    if variant is None:
        _require_our_formula(module, key, (type(module).forward,))
        return LoRA(base, a, b, scale, share)
    magnitude = children["lora_magnitude_vector"]._modules[key]
    require_plain(f"{name}.magnitude", magnitude, type(magnitude))
    _require_our_formula(module, key, (type(module).forward, type(variant).forward, type(magnitude).forward))
    lora = LoRA(base, a, b, scale, share if module.training else 0.0)
    return DoRA(lora, reader.tensor(f"{name}.magnitude", magnitude, "weight"))


def _matrix(reader: Reader, name: str, module: Any) -> str:
    require_plain(name, module, nn.Linear)
    if reader.bias(name, module):
        raise Unsupported(f"{name} has a bias")
    return reader.tensor(name, module, "weight")


def _require_our_formula(module: Any, key: str, code: tuple[Any, ...]) -> None:
    if code not in _verdicts:
        _verdicts[code] = _fault(module, key)
    if fault := _verdicts[code]:
        raise Unsupported(fault)


def _fault(module: Any, key: str) -> str | None:
    """Compare PEFT's own code, run on a tiny copy of `module`, with the formula that we fuse."""
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    x, weight, a, b, magnitude = draw(3, 4), draw(5, 4), draw(2, 4), draw(5, 2), draw(5)

    def holding(owner: nn.Module, tensor: Tensor) -> nn.Module:
        owner.weight = nn.Parameter(tensor, requires_grad=False)
        return owner

    def linear(matrix: Tensor) -> nn.Module:
        return holding(nn.Linear(matrix.shape[1], matrix.shape[0], bias=False, device="meta"), matrix)

    # A tanh stands in for the dropout, to show where that is applied.
    parts, gain = {"lora_A": linear(a), "lora_B": linear(b), "lora_dropout": nn.Tanh()}, x.new_ones(())
    try:
        with torch.autocast("cpu", enabled=False):
            if key in module.lora_variant:
                parts["lora_magnitude_vector"] = holding(type(module.lora_magnitude_vector[key])(False), magnitude)
                gain = magnitude / (weight + 0.7 * b @ a).norm(dim=1)
            children = {kind: nn.ModuleDict({key: part}) for kind, part in parts.items()}
            tiny = copy.copy(module)
            children = module._modules | children | {"base_layer": linear(weight)}
            vars(tiny).update(_modules=children, scaling={key: 0.7}, training=True)
            expected = x @ weight.T + (gain - 1) * (x.tanh() @ weight.T) + gain * 0.7 * (x.tanh() @ a.T @ b.T)
            same = torch.allclose(type(module).forward(tiny, x), expected, rtol=1e-4, atol=1e-4)
    except Exception as error:
        return f"the check of PEFT's LoRA raised {type(error).__name__}: {error}"
    return None if same else "PEFT's LoRA differs from the formula that we fuse"
