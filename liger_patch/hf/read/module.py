"""What all readers share: the one check that lets the engine go around a module, and the names of its tensors."""

from typing import Any

from torch import Tensor, nn

from liger_patch.engine.run import Unsupported
from liger_patch.hf.compat import liger_kernel
from liger_patch.hf.compat.classes import is_attached, runs_ours
from liger_patch.hf.compat.inspection import can_go_around, is_under_a_mode, parameters_of
from liger_patch.hf.compat.provenance import is_foreign


class Reader:
    """Collects where the tensors that a description names are kept. What cannot be read raises `Unsupported`."""

    def __init__(self, fuses_lora: bool = True) -> None:
        self.fuses_lora = fuses_lora
        self.sources: dict[str, tuple[dict[str, Any], str]] = {}

    def tensor(self, name: str, module: nn.Module, attribute: str) -> str:
        if (store := parameters_of(module)).get(attribute) is None:
            raise Unsupported(f"the {attribute} of {name} is computed, or is no parameter")
        self.sources[f"{name}.{attribute}"] = store, attribute
        return f"{name}.{attribute}"


def require_plain(name: str, module: Any, *classes: type) -> None:
    """Calling `module` must run nothing but our replacement or, with `classes`, the unchanged code of one of those."""
    if liger_kernel.owns(vars(module).get("forward")):
        raise Unsupported(liger_kernel.REASON)
    if not (type(module) in classes if classes else is_attached(module)):
        raise Unsupported(
            f"{name} is a {type(module).__module__}.{type(module).__name__}" + " and not patched" * (not classes)
        )
    if not can_go_around(module):
        raise Unsupported(f"{name} is hooked", "remove the hook, or put it on the layer as a whole")
    if _has_foreign_forward(type(module)) if classes else not runs_ours(module):
        raise Unsupported(f"the code of {name} has been replaced")
    if is_under_a_mode():
        raise Unsupported("a TorchFunctionMode is active")


def _has_foreign_forward(cls: Any) -> bool:
    """PEFT's is checked by what it computes."""
    return not cls.__module__.startswith("peft.") and is_foreign(cls.forward)


def number(name: str, setting: Any) -> float:
    if not is_number(setting):
        raise Unsupported(f"{name} is a tensor")
    return float(setting)


def is_number(setting: Any) -> bool:
    """A tensor in its place may be trained, or change under a graph."""
    return not isinstance(setting, Tensor)
