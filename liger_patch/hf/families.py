"""The table of supported architectures."""

import importlib
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel


class Norm(NamedTuple):
    """The keywords of `ops.rms_norm`."""

    offset: float
    cast_first: bool


LLAMA_NORM, GEMMA_NORM = Norm(0.0, True), Norm(1.0, False)


@dataclass(frozen=True)
class Family:
    model_type: str
    package: str  # under transformers.models
    prefix: str  # of its class names
    norm: Norm
    decoder: str = "Model"  # the class that holds the layers

    @property
    def source(self) -> ModuleType:
        return importlib.import_module(f"transformers.models.{self.package}.modeling_{self.package}")

    def cls(self, suffix: str) -> Any:
        return getattr(self.source, self.prefix + suffix)

    def includes(self, model: object) -> bool:
        config = getattr(model, "config", None)
        return getattr(config, "model_type", None) == self.model_type and isinstance(model, self.cls("PreTrainedModel"))


FAMILIES = {
    family.model_type: family
    for family in (
        Family("llama", "llama", "Llama", LLAMA_NORM),
        Family("qwen2", "qwen2", "Qwen2", LLAMA_NORM),
        Family("qwen3", "qwen3", "Qwen3", LLAMA_NORM),
        Family("gemma", "gemma", "Gemma", GEMMA_NORM),
        Family("gemma2", "gemma2", "Gemma2", GEMMA_NORM),
        Family("gemma3_text", "gemma3", "Gemma3", GEMMA_NORM, decoder="TextModel"),
    )
}


def unsupported(what: str) -> ValueError:
    return ValueError(f"{what} is not supported; liger_patch supports transformers' own {', '.join(FAMILIES)}")


def find_models(root: nn.Module) -> list[tuple[Any, Family]]:
    """The outermost supported models in `root`, which may be one itself or a wrapper such as PEFT's or DDP's."""
    if not isinstance(root, nn.Module):
        raise TypeError(f"expected a model, got a {type(root).__name__}")
    outermost = _outermost(root)
    found = [(model, family) for model in outermost for family in FAMILIES.values() if family.includes(model)]
    if not found:
        names = [f"{type(model).__name__} (model type {model.config.model_type!r})" for model in outermost]
        raise unsupported(" or ".join(names) or type(root).__name__)
    return found


def _outermost(module: nn.Module) -> list[Any]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return [model for child in module.children() for model in _outermost(child)]
