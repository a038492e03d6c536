"""`apply_liger_kernel`, and `apply_liger_kernel_to_<family>` with Liger-Kernel's arguments in Liger-Kernel's order."""

import inspect
from typing import Any, Protocol

from torch import nn

from liger_patch.hf import families
from liger_patch.hf.api import patcher
from liger_patch.hf.options import Options, parse


class Swiglu(Protocol):
    def __call__(
        self,
        rope: bool = True,
        cross_entropy: bool = False,
        fused_linear_cross_entropy: bool = True,
        rms_norm: bool = True,
        swiglu: bool = True,
        model: nn.Module | None = None,
        **options: Any,
    ) -> None: ...


class Geglu(Protocol):
    def __call__(
        self,
        rope: bool = True,
        cross_entropy: bool = False,
        fused_linear_cross_entropy: bool = True,
        rms_norm: bool = True,
        geglu: bool = True,
        model: nn.Module | None = None,
        **options: Any,
    ) -> None: ...


class WithLayerNorm(Protocol):
    """Liger-Kernel has `layer_norm` in three different places."""

    def __call__(
        self,
        rope: bool = True,
        cross_entropy: bool = False,
        fused_linear_cross_entropy: bool = True,
        *rest: Any,
        **options: Any,
    ) -> None: ...


def apply_liger_kernel(**options: Any) -> None:
    """Patch every supported model in this process, loaded before or after. Other models are left alone."""
    if "model" in options:
        raise TypeError("apply_liger_kernel is for the whole process; for one model, write patch(model)")
    patcher.patch_process(None, parse(options))


def add_family(cls: type, *, like: str = "llama") -> Swiglu:
    """Support the architecture of `cls`, a `...ForCausalLM` that is built like a supported one. Returns its one-liner.

    Each part is checked against the architecture's own code before it is used, as for any family.
    """
    return one_liner(families.add(cls, like).model_type)


def one_liner(model_type: str, order: str = "rms_norm swiglu model") -> Any:
    """`order` names the arguments after the first three."""
    names = ("rope", "cross_entropy", "fused_linear_cross_entropy", *order.split())
    Parameter, defaults = inspect.Parameter, vars(Options()) | {"model": None}
    named = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=defaults[name]) for name in names]
    signature = inspect.Signature([*named, Parameter("options", Parameter.VAR_KEYWORD)])

    def apply(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments
        if isinstance(given.get("rope"), nn.Module):
            raise TypeError(f"the first argument is `rope`; write apply_liger_kernel_to_{model_type}(model=model)")
        model, options = given.pop("model", None), given.pop("options", {})
        if "layer_norm" in given:  # which 0.4.0 took in any form
            given["layer_norm"] = bool(given["layer_norm"])
        _apply(families.FAMILIES[model_type], model, parse(given | options))

    apply.__name__ = apply.__qualname__ = f"apply_liger_kernel_to_{model_type}"
    apply.__module__ = "liger_patch"
    apply.__doc__ = f"Patch `model`, or else every {model_type} model in this process, loaded before or after."
    vars(apply)["__signature__"] = signature
    return apply


def _apply(family: families.Family, model: nn.Module | None, options: Options) -> None:
    if model is None:
        patcher.patch_process(family, options)
        return
    found = families.find_models(model)
    if not (matching := [pair for pair in found if family.includes(pair[0])]):
        other, wanted = found[0][1].model_type, family.model_type
        raise ValueError(f"the model is a {other}, not a {wanted}; use apply_liger_kernel_to_{other} or patch")
    patcher.apply(matching, options)
