"""`apply_liger_kernel_to_<family>`, with Liger-Kernel's arguments in Liger-Kernel's order."""

from typing import Any, Protocol

from torch import nn

from liger_patch.hf import patcher
from liger_patch.hf.families import FAMILIES, find_models
from liger_patch.hf.options import parse


class SwigluOneLiner(Protocol):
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


class GegluOneLiner(Protocol):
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


def swiglu_one_liner(model_type: str) -> SwigluOneLiner:
    def apply(
        rope: bool = True,
        cross_entropy: bool = False,
        fused_linear_cross_entropy: bool = True,
        rms_norm: bool = True,
        swiglu: bool = True,
        model: nn.Module | None = None,
        **options: Any,
    ) -> None:
        _apply(model_type, model, rope, cross_entropy, fused_linear_cross_entropy, rms_norm, swiglu=swiglu, **options)

    return _named(apply, model_type)


def geglu_one_liner(model_type: str) -> GegluOneLiner:
    def apply(
        rope: bool = True,
        cross_entropy: bool = False,
        fused_linear_cross_entropy: bool = True,
        rms_norm: bool = True,
        geglu: bool = True,
        model: nn.Module | None = None,
        **options: Any,
    ) -> None:
        _apply(model_type, model, rope, cross_entropy, fused_linear_cross_entropy, rms_norm, geglu=geglu, **options)

    return _named(apply, model_type)


def _named(function: Any, model_type: str) -> Any:
    function.__name__ = function.__qualname__ = f"apply_liger_kernel_to_{model_type}"
    function.__module__ = "liger_patch"
    function.__doc__ = f"Patch `model`, or else every {model_type} model in this process, loaded before or after."
    return function


def _apply(model_type: str, model: nn.Module | None, /, *switches: bool, **keywords: Any) -> None:
    if isinstance(switches[0], nn.Module):
        raise TypeError(f"the first argument is `rope`; write apply_liger_kernel_to_{model_type}(model=model)")
    names = ("rope", "cross_entropy", "fused_linear_cross_entropy", "rms_norm")
    options, family = parse(dict(zip(names, switches, strict=True)) | keywords), FAMILIES[model_type]
    if model is None:
        patcher.patch_process(family, options)
        return
    found = find_models(model)
    if not (matching := [pair for pair in found if pair[1] is family]):
        other = found[0][1].model_type
        raise ValueError(f"the model is a {other}, not a {model_type}; use apply_liger_kernel_to_{other} or patch")
    patcher.apply(matching, options)
