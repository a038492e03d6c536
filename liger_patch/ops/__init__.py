"""The kernels as functions on tensors, usable without transformers, and the registry that picks among them."""

from liger_patch.hardware import HAS_TRITON
from liger_patch.ops._attention import attention
from liger_patch.ops._cross_entropy import cross_entropy
from liger_patch.ops._decode import decode_attention, decode_attention_partials, merge_attention
from liger_patch.ops._experts import experts
from liger_patch.ops._glu import geglu, swiglu
from liger_patch.ops._layer_norm import layer_norm
from liger_patch.ops._linear_cross_entropy import linear_cross_entropy
from liger_patch.ops._linear_divergence import linear_divergence
from liger_patch.ops._normalizers import softmax, sparsemax
from liger_patch.ops._recurrent import causal_conv, gated_delta_rule
from liger_patch.ops._rms_norm import rms_norm
from liger_patch.ops._rope import rope
from liger_patch.ops._serving import mla_rope_fp8, rope_cached
from liger_patch.ops._softplus import softplus, softplus2, softplus_gate
from liger_patch.ops._token_logprobs import token_logprobs
from liger_patch.registry import Implementation, explain, implementations, pin, register

__all__ = [
    "Implementation",
    "attention",
    "causal_conv",
    "cross_entropy",
    "decode_attention",
    "decode_attention_partials",
    "experts",
    "explain",
    "gated_delta_rule",
    "geglu",
    "implementations",
    "layer_norm",
    "linear_cross_entropy",
    "linear_divergence",
    "merge_attention",
    "mla_rope_fp8",
    "pin",
    "register",
    "rms_norm",
    "rope",
    "rope_cached",
    "softmax",
    "softplus",
    "softplus2",
    "softplus_gate",
    "sparsemax",
    "swiglu",
    "token_logprobs",
]

if HAS_TRITON:
    from liger_patch.kernels.softplus import softplus as tl_softplus
    from liger_patch.kernels.softplus import softplus2 as tl_softplus2

    __all__ += ["tl_softplus", "tl_softplus2"]
