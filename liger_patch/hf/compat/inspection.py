"""Whether a module is no more than it seems, so that a fused path may go around it."""

import functools
import types
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook
from torch import nn
from torch.nn.modules import module as torch_module
from torch.overrides import _get_current_function_mode_stack
from transformers.utils import output_capturing

from liger_patch.hf.compat import hub_kernels, swift, trl
from liger_patch.hf.compat.classes import is_attached, runs_ours, stock_class, unwrapped
from liger_patch.hf.compat.provenance import home_of

_FRAMEWORKS = ("torch.distributed.fsdp.", "torch.distributed._composable.", "accelerate.hooks")
_AUTOCAST = ("accelerate.utils.operations", "torch.amp.autocast_mode")


def stranger(module: nn.Module, expected: Any) -> str | None:
    """Why `module` cannot be taken for a plain instance of the class `expected`, or None if it can."""
    cls = stock_class(type(module))
    cls = getattr(cls, "_liger_stands_for", cls)  # in the check on a tiny model
    if not issubclass(cls, expected):
        return f"it is a {cls.__name__}"
    for name in ("forward", "_norm", "_apply_gate"):
        if unwrapped(getattr(cls, name, None)) is not unwrapped(getattr(expected, name, None)):
            return f"{cls.__name__} has its own {name}"
    plain = reaches_class_forward(module) or hub_kernels.runs_on(module)
    return None if plain else "its forward was replaced on the instance"


def reaches_class_forward(module: nn.Module) -> bool:
    """Whether calling `module` runs its class's `forward`. accelerate wraps it on the instance, in two ways."""
    if (own := module.__dict__.get("forward")) is None:
        return True
    own, cast = _behind_autocast(own)
    if type(own) is functools.partial and home_of(own.func) == "accelerate.hooks":
        own, inner_cast = _behind_autocast(module.__dict__.get("_old_forward"))
        cast = cast or inner_cast
    if cast:  # the head's `forward` alone expects that, and stays right whatever the class has become since
        return "_original_forward" in module.__dict__ and home_of(own) == "liger_patch.hf.modules.head"
    return getattr(own, "__func__", None) is type(module).forward


def _behind_autocast(forward: Any) -> tuple[Any, bool]:
    """What accelerate's mixed precision wraps, and whether it does."""
    forward = outer = trl.behind_head(forward)
    while home_of(forward) in _AUTOCAST and hasattr(forward, "__wrapped__"):
        forward = trl.behind_head(forward.__wrapped__)
    return forward, forward is not outer


def is_unhooked(module: nn.Module) -> bool:
    """Whether calling `module` does nothing but run its class's `forward`, so that a fused path may stand in for it."""
    own = module.__dict__.get("forward")  # accelerate leaves the class's own there when it removes a hook
    plain = own is None or own == types.MethodType(type(module).forward, module) or swift.only_moves_the_input(module)
    return plain and not is_hooked(module)


def is_hooked(module: nn.Module) -> bool:
    return bool(
        (module._forward_hooks and not all(map(_changes_no_value, module._forward_hooks.values())))
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or has_global_hooks()
    )


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def is_under_a_mode() -> bool:
    """Whether a `TorchFunctionMode` may change torch's functions. That of `with torch.device(...)` does not."""
    modes = _get_current_function_mode_stack() if torch._C._len_torch_function_stack() else ()
    return any(not type(mode).__module__.startswith("torch.") for mode in modes)


def can_go_around(module: nn.Module) -> bool:
    """Whether it is unhooked, but for the hook by which `device_map` moves the input of a resident module."""
    hook: Any = vars(module).get("_hf_hook")
    resident = type(hook) is AlignDevicesHook and not (hook.offload or hook.io_same_device)
    return is_unhooked(module) or (resident and reaches_class_forward(module) and not is_hooked(module))


def needs_no_switch(root: nn.Module, mode: bool) -> bool:
    """Whether all below `root` is in this mode already, and would do nothing else in `train`."""
    pending: list[Any] = list(root._modules.values())
    for module in pending:
        if module is not None:
            if module.training is not mode or type(module).train is not nn.Module.train or "train" in module.__dict__:
                return False
            pending += module._modules.values()
    return root.training is mode


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """DataParallel's replicas hold theirs as plain attributes."""
    return vars(module) if is_replica(module) else module._parameters


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in vars(module)


def has_only_framework_hooks(module: nn.Module) -> bool:
    """Whether all that is hooked to `module` moves weights and tensors about, whatever their shape."""
    if is_unhooked(module):
        return True
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    hooks = [hook for kind in kinds for hook in getattr(module, kind).values()]
    hooks += [hook for kind in kinds for hook in getattr(torch_module, f"_global{kind}").values()]
    if "forward" in module.__dict__:
        hooks.append(module.__dict__.get("_hf_hook") if reaches_class_forward(module) else None)
    return all(_changes_no_value(hook) or _is_framework_hook(hook) for hook in hooks)


def _is_framework_hook(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_FRAMEWORKS)


def may_edit_the_mask(module: Any, decoder: Any) -> bool:
    """Whether a user's code gets the keywords of a call to `module`, and may take a compact mask for a dense one."""
    for key in module._forward_pre_hooks_with_kwargs:
        if not _is_framework_hook(module._forward_pre_hooks[key]):
            return True
    for name in ("_orig_mod", "_checkpoint_wrapped_module"):  # torch's wrappers
        if name in module._modules:
            return may_edit_the_mask(module._modules[name], decoder)
    if not reaches_class_forward(module):
        compiled = getattr(module.__dict__.get("forward"), "_torchdynamo_orig_callable", None)
        if getattr(compiled, "__func__", None) not in (type(module).forward, stock_class(type(module)).forward):
            return True
    if is_attached(module):
        return not runs_ours(module)
    return not type(module).forward.__module__.startswith(("transformers.", "torch.", decoder.__module__))


def _changes_no_value(hook: Any) -> bool:
    """With gradient checkpointing, transformers and PEFT hook the embedding to make its output require a gradient."""
    ask_for_gradients = getattr(hook, "__name__", "").startswith("make_inputs_require_grad")
    return _only_records(hook) or (ask_for_gradients and hook.__module__.startswith(("transformers.", "peft.")))


def is_collected(output: str) -> bool:
    """Whether transformers' hooks are collecting this kind of output in the call that is running."""
    return output in (output_capturing._active_collector.get() or ())


def _only_records(hook: Any) -> bool:
    """transformers' hooks for `output_attentions` and the like. They stay for good, and idle unless the call asks."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"
