"""Triton device code and its launchers. Without Triton this package is empty and the registry never asks for it."""

from liger_patch.hardware import HAS_TRITON

if HAS_TRITON:
    from liger_patch.kernels import (
        attention,
        conv,
        cross_entropy,
        delta,
        divergence,
        documents,
        dropout,
        experts,
        few_rows,
        four_bit,
        fp8,
        fp8_glu,
        gated_norm,
        gather,
        glu,
        glu_product,
        head_product,
        head_rope,
        layer_norm,
        logprob_divergence,
        logprobs,
        residual,
        rms_norm,
        rope,
        serving_rope,
        softmax,
        softplus,
        sparsemax,
    )

    __all__ = [
        "attention", "conv", "cross_entropy", "delta", "divergence", "documents", "dropout", "experts", "few_rows",
        "four_bit", "fp8", "fp8_glu", "gated_norm", "gather", "glu", "glu_product", "head_product", "head_rope",
        "layer_norm", "logprob_divergence", "logprobs", "residual", "rms_norm", "rope", "serving_rope", "softmax",
        "softplus", "sparsemax",
    ]
