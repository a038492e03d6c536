"""transformers' hub kernels, which it sets as a module's `forward` at loading and at each `train()` or `eval()`.

They give way on the modules that we replace, and stay on all others.
"""

import types
from typing import Any

from torch import nn

# The `kernels` package passes over a module whose class has this.
MEMBERS = {"kernel_condition": staticmethod(lambda module: False)}


def runs_on(module: nn.Module) -> bool:
    """Whether the module's `forward` is a hub kernel, which by its contract computes what the class does."""
    return "_kernel_repo" in vars(module) and isinstance(vars(module).get(_slot(module)), types.MethodType)


def take_off(module: nn.Module) -> None:
    if runs_on(module):
        del vars(module)["_kernel_repo"]
        if _slot(module) == "forward":
            del vars(module)["forward"]
        else:
            vars(module)["_old_forward"] = types.MethodType(type(module).forward, module)


def put_back(model: Any) -> None:
    if getattr(model, "use_kernels", False):
        model.set_use_kernels(True)


def _slot(module: nn.Module) -> str:
    return "_old_forward" if "_old_forward" in vars(module) else "forward"  # under accelerate's hook, or not
