"""What all readers share: the one check that lets the engine go around a module, and the names of its tensors."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from liger_patch.engine.run import Unsupported
from liger_patch.hf.compat import liger_kernel
from liger_patch.hf.compat.classes import is_attached, runs_ours
from liger_patch.hf.compat.inspection import can_go_around, is_under_a_mode, parameters_of
from liger_patch.hf.compat.provenance import home_of, is_foreign


class Reader:
    """Collects where the tensors that a description names are kept. What cannot be read raises `Unsupported`."""

    def __init__(self, fuses_lora: bool = True, fp8: bool = False) -> None:
        self.fuses_lora, self.fp8 = fuses_lora, fp8
        self.not_in_fp8: list[str] = []  # for each linear that cannot be, why
        self.sources: dict[str, tuple[dict[str, Any], str]] = {}
        self.fetchers: list[Callable[[], dict[str, Tensor]]] = []  # for those that are no plain parameters

    def tensor(self, name: str, module: nn.Module, attribute: str) -> str:
        if (store := parameters_of(module)).get(attribute) is None:
            raise Unsupported(f"the {attribute} of {name} is computed, or is no parameter")
        self.sources[f"{name}.{attribute}"] = store, attribute
        return f"{name}.{attribute}"

    def bias(self, name: str, module: Any) -> str | None:
        absent = parameters_of(module).get("bias") is None and module.bias is None
        return None if absent else self.tensor(name, module, "bias")


def full_name(thing: Any) -> str:
    """Of its class."""
    return f"{type(thing).__module__}.{type(thing).__name__}"


def saved_copy(name: str, module: Any) -> Any:
    """`module`, or under PEFT's `modules_to_save` whichever of the original and its copies a call would reach."""
    if full_name(module) != "peft.utils.other.ModulesToSaveWrapper":
        return module
    require_plain(name, module, type(module))
    active, copies = module.active_adapters, module.modules_to_save
    is_on = active and not module.disable_adapters and all(key in copies for key in active)
    return copies[active[0]] if is_on else module.original_module


def dropout_share(name: str, module: Any) -> float:
    require_plain(name, module, nn.Identity, nn.Dropout)
    return float(module.p) if type(module) is nn.Dropout and module.training else 0.0


def require_plain(name: str, module: Any, *classes: type) -> None:
    """Calling `module` must run nothing but our replacement or, with `classes`, the unchanged code of one of those."""
    if liger_kernel.owns(vars(module).get("forward")):
        raise Unsupported(liger_kernel.REASON)
    if not (type(module) in classes if classes else is_attached(module)):
        raise Unsupported(f"{name} is a {full_name(module)}" + " and not patched" * (not classes))
    if not can_go_around(module):
        raise Unsupported(f"{name} is hooked", "remove the hook, or put it on the layer as a whole")
    if _has_foreign_forward(type(module)) if classes else not runs_ours(module):
        raise Unsupported(f"the code of {name} has been replaced")
    if is_under_a_mode():
        raise Unsupported("a TorchFunctionMode is active")


def _has_foreign_forward(cls: Any) -> bool:
    """PEFT's LoRA is checked by what it computes."""
    library = cls.__module__.partition(".")[0]
    if library in ("peft", "bitsandbytes"):
        return not (cls.__module__.startswith("peft.tuners.lora.") or home_of(cls.forward).startswith(library))
    return is_foreign(cls.forward)


def number(name: str, setting: Any) -> float:
    if not is_number(setting):
        raise Unsupported(f"{name} is a tensor")
    return float(setting)


def is_number(setting: Any) -> bool:
    """A tensor in its place may be trained, or change under a graph."""
    return not isinstance(setting, Tensor)
