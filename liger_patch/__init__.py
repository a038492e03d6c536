"""Fused Triton kernels for Llama, Qwen and Gemma in transformers, with one line."""

# ruff: noqa: F405

import importlib
import sys
from typing import TYPE_CHECKING, Any

from liger_patch import _missing
from liger_patch import versions as _versions

if TYPE_CHECKING:
    from liger_patch import ops as ops
    from liger_patch import optim as optim
    from liger_patch import transformers as transformers
    from liger_patch.hf import *  # noqa: F403

__all__ = [
    "AutoLigerKernelForCausalLM",
    "AutoLigerModel",
    "add_family",
    "apply_liger_kernel",
    "apply_liger_kernel_to_gemma",
    "apply_liger_kernel_to_gemma2",
    "apply_liger_kernel_to_gemma3",
    "apply_liger_kernel_to_gemma3_text",
    "apply_liger_kernel_to_gemma3n",
    "apply_liger_kernel_to_gemma4",
    "apply_liger_kernel_to_gemma4_text",
    "apply_liger_kernel_to_gemma4_unified",
    "apply_liger_kernel_to_gemma4_unified_text",
    "apply_liger_kernel_to_gpt_oss",
    "apply_liger_kernel_to_granite",
    "apply_liger_kernel_to_llama",
    "apply_liger_kernel_to_llama4",
    "apply_liger_kernel_to_ministral",
    "apply_liger_kernel_to_ministral3",
    "apply_liger_kernel_to_mistral",
    "apply_liger_kernel_to_mistral3",
    "apply_liger_kernel_to_mixtral",
    "apply_liger_kernel_to_mllama",
    "apply_liger_kernel_to_olmo2",
    "apply_liger_kernel_to_olmo3",
    "apply_liger_kernel_to_paligemma",
    "apply_liger_kernel_to_phi3",
    "apply_liger_kernel_to_qwen2",
    "apply_liger_kernel_to_qwen2_5_vl",
    "apply_liger_kernel_to_qwen2_moe",
    "apply_liger_kernel_to_qwen2_vl",
    "apply_liger_kernel_to_qwen3",
    "apply_liger_kernel_to_qwen3_5",
    "apply_liger_kernel_to_qwen3_5_moe",
    "apply_liger_kernel_to_qwen3_moe",
    "apply_liger_kernel_to_qwen3_next",
    "apply_liger_kernel_to_qwen3_vl",
    "apply_liger_kernel_to_qwen3_vl_moe",
    "apply_liger_kernel_to_smollm3",
    "patch",
    "report",
    "unpatch",
]

sys.meta_path.append(_missing.Submodules)

if not TYPE_CHECKING:  # a type checker that saw this would accept any name, such as a misspelt one-liner

    def __getattr__(name: str) -> Any:
        # Imported on first use, so that `liger_patch.ops` does not bring transformers with it.
        if name in __all__:
            _versions.require("torch", "transformers")
            return getattr(importlib.import_module("liger_patch.hf"), name)
        if name in ("ops", "optim", "transformers"):
            return importlib.import_module(f"liger_patch.{name}")
        raise AttributeError(f"module 'liger_patch' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
