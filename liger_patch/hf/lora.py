"""Reading a linear layer, bare or under PEFT's LoRA, as the fused layer takes it."""

import copy
import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

from liger_patch.hf.inspection import is_bare, linear_obstacle
from liger_patch.reference.layer import Adapter, adapted_linear

Linear = tuple[list[Any], Adapter | None]  # the weight, the bias, A and B; and the adapter's settings
_verdicts: dict[Any, str | None] = {}


def is_lora(module: nn.Module) -> bool:
    peft = sys.modules.get("peft.tuners.lora.layer")  # never imported here: a model that has an adapter has done so
    return peft is not None and type(module) is peft.Linear


def read(name: str, module: Any, lora: bool) -> Linear | str:
    """What `module` computes as things stand, or why it has to be called."""
    if type(module) is nn.Linear or not is_lora(module):
        return linear_obstacle(name, module) or ([*_own(module), None, None], None)
    if not lora:
        return f"{name} has an adapter, and lora=False"
    if not is_bare(module):
        return f"{name} is hooked"
    forward = type(module).forward
    if forward not in _verdicts and (found := _read_lora(name, module)) and not isinstance(found, str) and found[1]:
        _verdicts[forward] = _fault(module)
    return _verdicts.get(forward) or _read_lora(name, module)


def _own(linear: Any) -> tuple[Tensor, Tensor | None]:
    return linear._parameters["weight"], linear._parameters["bias"]


def _read_lora(name: str, module: Any) -> Linear | str:
    children = module._modules
    if reason := linear_obstacle(name, children["base_layer"]):
        return reason
    base, active = _own(children["base_layer"]), _active(module)
    if module.disable_adapters and module.merged:
        return f"{name} has yet to unmerge its disabled adapter"
    if module.disable_adapters or module.merged or not active:
        return [*base, None, None], None
    if len(active) > 1:
        return f"{name} has several active adapters"
    key = active[0]
    if key in module.lora_variant:
        return f"{name} is a {type(module.lora_variant[key]).__name__}"
    a, b, dropout = (children[kind]._modules[key] for kind in ("lora_A", "lora_B", "lora_dropout"))
    if reason := linear_obstacle(name, a) or linear_obstacle(name, b):
        return f"in its adapter, {reason}"
    (a, a_bias), (b, b_bias), scale = _own(a), _own(b), module.scaling[key]
    if a_bias is not None or b_bias is not None or type(scale) not in (int, float) or not scale:
        return f"the adapter of {name} has a bias, or a scale that is zero or not a plain number"
    if type(dropout) not in (nn.Identity, nn.Dropout) or not is_bare(dropout):
        return f"the dropout of {name} is hooked or not torch's"
    share = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0
    return [*base, a, b], Adapter(float(scale), float(share))


def _active(module: Any) -> list[str]:
    return [key for key in module.active_adapters if key in module._modules["lora_A"]._modules]


def _fault(module: Any) -> str | None:
    """Compare PEFT's own code, run on a tiny twin of `module`, with the formula that we fuse."""
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    x, weight, a, b = draw(3, 4), draw(5, 4), draw(2, 4), draw(5, 2)
    twin, (key,) = copy.copy(module), _active(module)

    def linear(matrix: Tensor) -> nn.Module:
        made = nn.Linear(matrix.shape[1], matrix.shape[0], bias=False, device="meta")
        made.weight = nn.Parameter(matrix, requires_grad=False)
        return made

    # A tanh stands in for the dropout, to show where that is applied.
    parts = {"lora_A": linear(a), "lora_B": linear(b), "lora_dropout": nn.Tanh()}
    tiny = {kind: nn.ModuleDict({key: part}) for kind, part in parts.items()} | {"base_layer": linear(weight)}
    vars(twin).update(_modules=module._modules | tiny, scaling={key: 0.7})
    try:
        with torch.autocast("cpu", enabled=False):
            expected = x @ weight.T + adapted_linear(x.tanh(), 0 * weight, None, a, b, Adapter(0.7, 0))
            same = torch.allclose(twin.forward(x), expected, rtol=1e-4, atol=1e-4)
    except Exception as error:
        return f"the check of PEFT's LoRA raised {type(error).__name__}: {error}"
    return None if same else "PEFT's LoRA differs from the formula that we fuse"
