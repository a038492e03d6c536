"""Liger-Kernel's modules, losses and entry points, under their own names and on our kernels."""

# ruff: noqa: F405

import sys
from typing import TYPE_CHECKING, Any

import liger_patch
from liger_patch import _missing
from liger_patch.transformers._cross_entropy import (
    CrossEntropyOutput,
    LigerCrossEntropyLoss,
    LigerFusedLinearCrossEntropyLoss,
)
from liger_patch.transformers._divergences import LigerFusedLinearJSD, LigerJSD, LigerKLDIVLoss
from liger_patch.transformers._entry_points import _apply_liger_kernel, _apply_liger_kernel_to_instance
from liger_patch.transformers._mlps import (
    LigerBlockSparseTop2MLP,
    LigerGEGLUMLP,
    LigerPhi3SwiGLUMLP,
    LigerQwen3MoeSwiGLUMLP,
    LigerSwiGLUMLP,
)
from liger_patch.transformers._norms import (
    LigerLayerNorm,
    LigerRMSNorm,
    LigerRMSNormForGemma,
    LigerRMSNormForGemma2,
    LigerRMSNormForGemma3,
    LigerRMSNormForGemma4,
    LigerRMSNormForOlmo2,
    LigerRMSNormForQwen3Next,
    LigerSoftmax,
    LigerSparsemax,
)
from liger_patch.transformers._rotary import liger_rotary_pos_emb

if TYPE_CHECKING:
    from liger_patch.hf import *  # noqa: F403

__all__ = [
    "AutoLigerKernelForCausalLM",
    "CrossEntropyOutput",
    "LigerBlockSparseTop2MLP",
    "LigerCrossEntropyLoss",
    "LigerFusedLinearCrossEntropyLoss",
    "LigerFusedLinearJSD",
    "LigerGEGLUMLP",
    "LigerJSD",
    "LigerKLDIVLoss",
    "LigerLayerNorm",
    "LigerPhi3SwiGLUMLP",
    "LigerQwen3MoeSwiGLUMLP",
    "LigerRMSNorm",
    "LigerRMSNormForGemma",
    "LigerRMSNormForGemma2",
    "LigerRMSNormForGemma3",
    "LigerRMSNormForGemma4",
    "LigerRMSNormForOlmo2",
    "LigerRMSNormForQwen3Next",
    "LigerSoftmax",
    "LigerSparsemax",
    "LigerSwiGLUMLP",
    "_apply_liger_kernel",
    "_apply_liger_kernel_to_instance",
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
    "liger_rotary_pos_emb",
]

if not TYPE_CHECKING:  # a type checker that saw this would accept any name

    def __getattr__(name: str) -> Any:
        if name in __all__:  # the one-liners and the Auto class, which bring transformers with them
            return getattr(liger_patch, name)
        if (advice := _missing.advice(name)) is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # `hasattr` needs an AttributeError, but `from ... import` would replace its message.
        importing = sys._getframe(1).f_code.co_name == "_handle_fromlist"
        raise (ImportError if importing else AttributeError)(f"{__name__} has no {name}: {advice}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
