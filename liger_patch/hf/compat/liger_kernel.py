"""Liger-Kernel, the other package: noticing that it has been applied to a model as well, and reading its config."""

import sys
from typing import Any

import torch
from torch import nn

from liger_patch.hf.compat import trl
from liger_patch.hf.compat.classes import stock_class
from liger_patch.hf.compat.provenance import callees

REASON = "liger_kernel has patched the model too; use only one of the two"
EXPLANATION = (
    "liger_kernel has patched this model too, and the two do not combine; remove its apply_liger_kernel_to_* call "
    "or its Auto class, patch the model before a trainer with use_liger_kernel=True trains it, and start a new process"
)


def is_applied(model: nn.Module) -> bool:
    """It replaces classes, their `forward`, an instance's `forward`, or a function that one of those calls."""
    if "liger_kernel" not in sys.modules:
        return False
    modules = list(model.modules())
    code: list[Any] = [torch.nn.functional.cross_entropy]
    code += [vars(each).get(name) for each in modules for name in ("forward", "_old_forward", "_original_forward")]
    for cls in {stock_class(type(each)) for each in modules}:
        # A class that it replaced after the model was built still upsets the check on a tiny model.
        code += [cls, getattr(sys.modules.get(cls.__module__), cls.__name__, None), cls.forward]
        code += callees(cls.forward).values() if cls.__module__.startswith("transformers.models.") else ()
    return any(map(owns, code))


def owns(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith("liger_kernel.")


def options_in(config: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Our options in a trainer's `liger_kernel_config`."""
    ignored = ["relu_squared"]  # Liger-Kernel's switch for a family that we lack
    if trl.has_head(model):
        ignored.append(
            "fused_linear_cross_entropy"
        )  # TRL sets it to False to protect its head, which we leave in place
    return {name: value for name, value in config.items() if name not in ignored}
