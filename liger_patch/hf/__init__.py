"""The transformers side: the only code that imports it."""

from liger_patch.hf.auto import AutoLigerModel
from liger_patch.hf.one_liners import geglu_one_liner, swiglu_one_liner
from liger_patch.hf.patcher import patch, unpatch
from liger_patch.hf.reporting import report

AutoLigerKernelForCausalLM = AutoLigerModel

apply_liger_kernel_to_llama = swiglu_one_liner("llama")
apply_liger_kernel_to_qwen2 = swiglu_one_liner("qwen2")
apply_liger_kernel_to_qwen3 = swiglu_one_liner("qwen3")
apply_liger_kernel_to_gemma = geglu_one_liner("gemma")
apply_liger_kernel_to_gemma2 = geglu_one_liner("gemma2")
apply_liger_kernel_to_gemma3_text = geglu_one_liner("gemma3_text")

__all__ = ["AutoLigerModel", "patch", "report", "unpatch"]
