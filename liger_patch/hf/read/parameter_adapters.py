"""LoRA through PEFT's `target_parameters`, which wraps a module once for each parameter that it adapts."""

import copy
import functools
from typing import Any

import torch
from torch import nn

from liger_patch.engine.run import Unsupported
from liger_patch.hf.read.adapters import PARAMETER_WRAPPER, active_adapter, factors
from liger_patch.hf.read.module import Reader, full_name

_verdicts: dict[Any, str | None] = {}


def base_of(module: Any) -> Any:
    while full_name(module) == PARAMETER_WRAPPER:
        module = module._modules["base_layer"]
    return module


def read(
    reader: Reader, name: str, module: Any, known: tuple[str, ...]
) -> tuple[Any, dict[str, tuple[str, str, float]]]:
    """The module below the wrappers, and for each adapted parameter the names of A and B, and the scale."""
    found: dict[str, tuple[str, str, float]] = {}
    while full_name(module) == PARAMETER_WRAPPER:
        target = f"{name}.{module.parameter_name}"
        if (key := active_adapter(reader, target, module)) is not None:
            if module.parameter_name not in known or module.parameter_name in found or key in module.lora_variant:
                raise Unsupported(f"{target} has an adapter of a kind that is not fused")
            _require_our_layout(module, key)
            found[module.parameter_name] = factors(reader, target, module, key)
        module = module._modules["base_layer"]
    return module, found


def _require_our_layout(module: Any, key: str) -> None:
    stacked, transposed = module.num_experts > 1, getattr(base_of(module), "is_transposed", False)
    kind = type(module).forward, stacked, transposed, vars(module).get("_did_swap_in_out_features")
    if kind not in _verdicts:
        _verdicts[kind] = _fault(module, key, stacked, transposed)
    if fault := _verdicts[kind]:
        raise Unsupported(fault)


class _Holder(nn.Module):
    weight: nn.Parameter

    def forward(self, _: Any) -> Any:
        return self.weight + 0


def _fault(module: Any, key: str, stacked: bool, transposed: bool) -> str | None:
    """Compare the weight that PEFT's own code builds, on a tiny copy of `module`, with how we read its factors."""
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    experts = 3 if stacked else 1
    weight, a, b = draw(experts, 5, 4), draw(experts * 2, 4), draw(5, 2 * experts)

    def holding(tensor: torch.Tensor) -> nn.Module:
        holder = _Holder()
        holder.weight = nn.Parameter(tensor, requires_grad=False)
        return holder

    def as_stored(matrices: torch.Tensor) -> torch.Tensor:
        return (matrices.mT if transposed else matrices).squeeze(0)

    try:
        with torch.autocast("cpu", enabled=False):
            expected = as_stored(weight + 0.7 * b.view(5, 2, experts).permute(2, 0, 1) @ a.view(experts, 2, 4))
            children = {kind: nn.ModuleDict({key: holding(x)}) for kind, x in (("lora_A", a), ("lora_B", b))}
            tiny, children = copy.copy(module), module._modules | children | {"base_layer": holding(as_stored(weight))}
            vars(tiny).update(_modules=children, scaling={key: 0.7}, num_experts=experts, parameter_name="weight")
            same = torch.allclose(type(module).forward(tiny, a), expected, rtol=1e-4, atol=1e-4)
    except Exception as error:
        return f"the check of PEFT's target_parameters raised {type(error).__name__}: {error}"
    return None if same else "PEFT lays out the adapters of target_parameters in another way than we read them"
