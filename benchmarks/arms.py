"""A workload's model, set up as each of the compared arms has it."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import liger_patch
from benchmarks.harness import config_of, let_fla_run
from benchmarks.jobs import targets


def build(workload: dict[str, Any], arm: str) -> Any:
    """The same random bf16 weights in every arm."""
    config = config_of(workload["model"])
    attention = workload.get("stock_attention", "sdpa")
    if arm == "expert" and (config.model_type.startswith("gemma") or workload.get("layout") == "packed"):
        attention = "flex_attention"
    if "qwen3.5" in workload["model"]:
        let_fla_run()
    if arm == "liger":
        from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

        MODEL_TYPE_TO_APPLY_LIGER_FN[config.model_type]()
    has_tower = hasattr(config, "vision_config")
    auto_class: Any = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = auto_class.from_config(config, dtype=torch.bfloat16, attn_implementation=attention)
    if has_tower:  # which these batches of text never reach
        model.get_encoder("image").requires_grad_(False)
    if workload.get("bits") == 4:
        quantise(model)
    if arm in ("ours", "plain", "fp8"):
        options = workload.get("options", {})
        liger_patch.patch(model, strict=True, fast_generate=arm != "plain", fp8=arm == "fp8", **options)
    if arm == "torchao":  # one scale a tensor, which is its fastest
        importlib.import_module("torchao.float8").convert_to_float8_training(model.get_decoder())
    if workload.get("checkpointing"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if rank := workload.get("lora_rank"):
        from peft import LoraConfig, get_peft_model

        adapted: Any = targets(workload) if workload.get("lora_on_experts") else {"target_modules": "all-linear"}
        model = get_peft_model(model, LoraConfig(r=rank, task_type="CAUSAL_LM", **adapted))
    return model


def quantise(model: Any) -> None:
    """To NF4 with nested scales, as `load_in_4bit` would, without the time to write and read a checkpoint."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    settings: dict[str, Any] = {"quant_type": "nf4", "compress_statistics": True}
    for name, old in list((layers := model.get_decoder().layers).named_modules()):
        if type(old) is torch.nn.Linear:
            new = Linear4bit(old.in_features, old.out_features, False, torch.bfloat16, device="meta", **settings)
            weight: Any = Params4bit(old.weight.data, False, module=new, **settings)
            new.weight = weight.to(old.weight.device)
            layers.set_submodule(name, new)
    model.is_loaded_in_4bit = True


def loss_function(model: Any, arm: str) -> Callable[..., Tensor]:
    """From a batch to its loss."""
    if arm not in ("compiled", "expert", "torchao"):
        return lambda **batch: model(**batch, use_cache=False).loss
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    softcap = getattr(model.config, "final_logit_softcapping", None)
    for layer in decoder.layers:
        layer.compile()

    @torch.compile
    def compiled(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = head(hidden)
        return F.cross_entropy((torch.tanh(logits / softcap) * softcap if softcap else logits).float(), targets)

    def chunked(hidden: Tensor, targets: Tensor) -> Tensor:
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        return liger_fused_linear_cross_entropy(hidden, head.weight, targets, softcap=softcap, chunk_mem_const=32)

    def loss(labels: Tensor, **batch: Tensor) -> Tensor:
        hidden = decoder(**batch, use_cache=False).last_hidden_state.flatten(0, 1)
        return (chunked if arm == "expert" else compiled)(hidden, F.pad(labels, (0, 1), value=-100)[:, 1:].flatten())

    return loss
