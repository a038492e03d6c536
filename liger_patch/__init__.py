"""Fused Triton kernels for Llama, Qwen and Gemma in transformers, with one line."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from liger_patch.hf import (
        AutoLigerKernelForCausalLM,
        AutoLigerModel,
        apply_liger_kernel_to_gemma,
        apply_liger_kernel_to_gemma2,
        apply_liger_kernel_to_gemma3_text,
        apply_liger_kernel_to_llama,
        apply_liger_kernel_to_qwen2,
        apply_liger_kernel_to_qwen3,
        patch,
        report,
        unpatch,
    )

__all__ = [
    "AutoLigerKernelForCausalLM",
    "AutoLigerModel",
    "apply_liger_kernel_to_gemma",
    "apply_liger_kernel_to_gemma2",
    "apply_liger_kernel_to_gemma3_text",
    "apply_liger_kernel_to_llama",
    "apply_liger_kernel_to_qwen2",
    "apply_liger_kernel_to_qwen3",
    "patch",
    "report",
    "unpatch",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `liger_patch.ops` does not bring transformers with it.
    if name in __all__:
        return getattr(importlib.import_module("liger_patch.hf"), name)
    raise AttributeError(f"module 'liger_patch' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
