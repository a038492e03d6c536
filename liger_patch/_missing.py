"""Liger-Kernel's names that this package lacks, and what to use for each."""

_TORCH = "keep Liger-Kernel's, or write it in plain torch"
_OTHERWISE = "use patch(model) for a supported model, build it on liger_patch.ops, or keep Liger-Kernel's"
_PREFERENCES = "build preference losses on liger_patch.ops.token_logprobs, and distil with ops.linear_divergence"
_ADVICE = {
    "LigerMLP LigerSwiGLUMLPForMuseGlimmer": "use LigerSwiGLUMLP, which has the same weights",
    "LigerFalconH1MLP LigerFalconH1SwiGLUMLP": "call liger_patch.ops.swiglu between your own projections",
    "LigerTiledSwiGLUMLP LigerTiledGEGLUMLP": "use patch(model, activation_memory='offload'), which tiles the MLPs",
    "LigerExperts": "use liger_patch.ops.experts, or patch(model)",
    "LigerRMSNormForMuseGlimmer": "use LigerRMSNormForGemma4, which computes the same",
    "LigerRMSNormForMuseGlimmerTextCentered": "use LigerRMSNormForGemma2, which computes the same",
    "LigerFusedAddRMSNorm": "add the residual and call LigerRMSNorm",
    "LigerModulatedRMSNorm": "call LigerRMSNorm, then scale and shift its result",
    "liger_llama4_text_rotary_pos_emb": "use apply_liger_kernel_to_llama4, or liger_patch.ops.rope(interleaved=True)",
    "liger_llama4_vision_rotary_pos_emb": "use liger_patch.ops.rope(interleaved=True)",
    "LigerFusedLinearKLDivLoss": "use liger_patch.ops.linear_divergence if you have the teacher's hidden states",
    "LigerFusedLinearScoreCenteringLoss ISCorrection": "build the loss on liger_patch.ops.token_logprobs",
    "LigerVocabParallelCrossEntropy": "use torch.distributed.tensor.parallel.loss_parallel",
    "LigerTVDLoss LigerFusedCETVDLoss": _TORCH,
    "LigerDyT LigerPolyNorm LigerReLUSquared LigerMHC LigerMultiTokenAttention LigerGroupNorm": _TORCH,
    "is_transformers_available": "leave the check out, as transformers is installed with liger_patch",
    "MODEL_TYPE_TO_APPLY_LIGER_FN": "call _apply_liger_kernel(model_type), or liger_patch.apply_liger_kernel()",
    "trainer grpo_loss": _PREFERENCES,
    "model experimental": _OTHERWISE,
    "functional": "use liger_patch.ops",
    "monkey_patch": "import the one-liners from liger_patch.transformers itself",
}
_BY_NAME = {name: advice for names, advice in _ADVICE.items() for name in names.split()}
_MODULES = {
    "chunked_loss": _PREFERENCES,
    "env_report": "run liger-patch env",
    "functional": "use liger_patch.ops",
    "backends": "use liger_patch.ops.pin and liger_patch.ops.register",
    "megatron": "keep Liger-Kernel's",
}


def advice(name: str) -> str | None:
    if name.startswith("apply_liger_kernel_to_"):
        return (
            "that family is not supported. For one that is built like a supported one, "
            "liger_patch.add_family(ItsForCausalLM, like='llama') returns a one-liner"
        )
    return _BY_NAME.get(name, _OTHERWISE if name.lower().startswith("liger") else None)


class Submodules:
    """The last of Python's finders. Code that had `liger_kernel` replaced may import from submodules, which we lack."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        package, _, last = name.rpartition(".")
        if package == "liger_patch.transformers":
            remedy = _BY_NAME.get(last, f"import the same names from {package} itself")
        elif package == "liger_patch.ops":
            remedy = f"the ops are plain functions with gradients, such as {package}.swiglu"
        elif package == "liger_patch" and last in _MODULES:
            remedy = _MODULES[last]
        else:
            return
        raise ModuleNotFoundError(f"No module named {name!r}: {remedy}", name=name)
