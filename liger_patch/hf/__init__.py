"""The transformers side: the only code that imports it."""

from liger_patch.hf import pickles as pickles
from liger_patch.hf.api.auto import AutoLigerModel as AutoLigerModel
from liger_patch.hf.api.one_liners import Geglu, Swiglu, WithLayerNorm, one_liner
from liger_patch.hf.api.one_liners import add_family as add_family
from liger_patch.hf.api.one_liners import apply_liger_kernel as apply_liger_kernel
from liger_patch.hf.api.patcher import patch as patch
from liger_patch.hf.api.patcher import unpatch as unpatch
from liger_patch.hf.api.reporting import report as report

AutoLigerKernelForCausalLM = AutoLigerModel
_GEGLU = "rms_norm geglu model"

apply_liger_kernel_to_llama: Swiglu = one_liner("llama")
apply_liger_kernel_to_llama4: WithLayerNorm = one_liner("llama4", "rms_norm swiglu model layer_norm")
apply_liger_kernel_to_mllama: WithLayerNorm = one_liner("mllama", "layer_norm rms_norm swiglu model")
apply_liger_kernel_to_qwen2: Swiglu = one_liner("qwen2")
apply_liger_kernel_to_qwen2_moe: Swiglu = one_liner("qwen2_moe")
apply_liger_kernel_to_qwen2_vl: WithLayerNorm = one_liner("qwen2_vl", "rms_norm layer_norm swiglu model")
apply_liger_kernel_to_qwen2_5_vl: Swiglu = one_liner("qwen2_5_vl")
apply_liger_kernel_to_qwen3: Swiglu = one_liner("qwen3")
apply_liger_kernel_to_qwen3_moe: Swiglu = one_liner("qwen3_moe")
apply_liger_kernel_to_qwen3_vl: Swiglu = one_liner("qwen3_vl")
apply_liger_kernel_to_qwen3_vl_moe: Swiglu = one_liner("qwen3_vl_moe")
apply_liger_kernel_to_qwen3_next: Swiglu = one_liner("qwen3_next")
apply_liger_kernel_to_qwen3_5: Swiglu = one_liner("qwen3_5")
apply_liger_kernel_to_qwen3_5_moe: Swiglu = one_liner("qwen3_5_moe")
apply_liger_kernel_to_gemma: Geglu = one_liner("gemma", _GEGLU)
apply_liger_kernel_to_gemma2: Geglu = one_liner("gemma2", _GEGLU)
apply_liger_kernel_to_gemma3_text: Geglu = one_liner("gemma3_text", _GEGLU)
apply_liger_kernel_to_gemma3: WithLayerNorm = one_liner("gemma3", "layer_norm " + _GEGLU)
apply_liger_kernel_to_paligemma: WithLayerNorm = one_liner("paligemma", "layer_norm " + _GEGLU)
apply_liger_kernel_to_gemma3n: Geglu = one_liner("gemma3n", _GEGLU)
apply_liger_kernel_to_gemma4_text: Geglu = one_liner("gemma4_text", _GEGLU)
apply_liger_kernel_to_gemma4: WithLayerNorm = one_liner("gemma4", "layer_norm " + _GEGLU)
apply_liger_kernel_to_gemma4_unified_text: Geglu = one_liner("gemma4_unified_text", _GEGLU)
apply_liger_kernel_to_gemma4_unified: WithLayerNorm = one_liner("gemma4_unified", "layer_norm " + _GEGLU)
apply_liger_kernel_to_mistral: Swiglu = one_liner("mistral")
apply_liger_kernel_to_ministral: Swiglu = one_liner("ministral")
apply_liger_kernel_to_ministral3: Swiglu = one_liner("ministral3")
apply_liger_kernel_to_mistral3: Swiglu = one_liner("mistral3")
apply_liger_kernel_to_mixtral: Swiglu = one_liner("mixtral")
apply_liger_kernel_to_gpt_oss: Swiglu = one_liner("gpt_oss")
apply_liger_kernel_to_phi3: Swiglu = one_liner("phi3")
apply_liger_kernel_to_granite: Swiglu = one_liner("granite")
apply_liger_kernel_to_olmo2: Swiglu = one_liner("olmo2")
apply_liger_kernel_to_olmo3: Swiglu = one_liner("olmo3")
apply_liger_kernel_to_smollm3: Swiglu = one_liner("smollm3")
