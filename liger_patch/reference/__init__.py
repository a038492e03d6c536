"""Every op in plain torch: the specification, the fallback and, given fp64, the tests' oracle.

Arguments arrive checked, with defaults filled in and autocast's casts made by `liger_patch.ops`.
"""

from liger_patch.reference.activations import geglu, softmax, softplus, softplus2, softplus_gate, sparsemax, swiglu
from liger_patch.reference.attend import attention, decode_attention, decode_attention_partials, merge_attention
from liger_patch.reference.divergence import linear_divergence
from liger_patch.reference.loss import cross_entropy, linear_cross_entropy, token_logprobs
from liger_patch.reference.mixture import experts
from liger_patch.reference.norm import layer_norm, rms_norm
from liger_patch.reference.recurrent import causal_conv, gated_delta_rule, unit_length
from liger_patch.reference.rotary import mla_rope_fp8, rope, rope_cached

__all__ = [
    "attention",
    "causal_conv",
    "cross_entropy",
    "decode_attention",
    "decode_attention_partials",
    "experts",
    "gated_delta_rule",
    "geglu",
    "layer_norm",
    "linear_cross_entropy",
    "linear_divergence",
    "merge_attention",
    "mla_rope_fp8",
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
    "unit_length",
]
