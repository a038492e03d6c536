"""Whether attention runs on our kernel. All layers share one mask, so most reasons hold for a whole call."""

from typing import Any

import torch

from liger_patch.engine.batch import Batch
from liger_patch.hf.compat import replaced
from liger_patch.hf.compat.inspection import may_edit_the_mask, reaches_class_forward
from liger_patch.hf.plan.decisions import Fallback, expected, logged
from liger_patch.hf.read.attention import are_plain
from liger_patch.hf.read.inputs import HostInputs, asks_for, is_compact, is_matrix, may_wait_for, tokens_of

SPARSEMAX = expected("sparsemax forms the scores")
SCORES = logged("the call asks for the attention weights", "leave out output_attentions")
ODD_SCALE = Fallback("its scale or its cap is not a positive number")
DROPOUT = Fallback("attention has dropout", "set the config's attention_dropout to 0")
DENSE_MASK = logged("the mask has holes or biases, and so is not a range of keys for each query", "pad on one side")
NOT_CAUSAL = Fallback("attention is not causal")
MASKED_ROWS = logged(
    "padding that sees no key may carry a label, and eager attention gives it the mean of all values",
    "load with 'sdpa' as the attn_implementation",
)


def of_modules(decoder: Any) -> Fallback | None:
    """Why the layers cannot be given compact masks."""
    for layer in decoder.layers:
        module: Any = getattr(layer, "self_attn", None)
        if module is None and hasattr(layer, "linear_attn") and decoder._liger_any_shape:
            module = layer.linear_attn
        elif module is None and (hasattr(layer, "linear_attn") or hasattr(layer, "cross_attn")):
            continue  # these have masks of their own
        if not getattr(module, "_liger_compact", False) or not reaches_class_forward(module):
            return Fallback("not every layer is patched, and they share one mask", "patch again")
        if may_edit_the_mask(layer, decoder) or may_edit_the_mask(module, decoder):
            return Fallback("a hook or a forward of your own in a layer may edit the mask")
    return None


def of_causality(decoder: Any) -> Fallback | None:
    causal = all(getattr(getattr(layer, "self_attn", None), "is_causal", True) for layer in decoder.layers)
    return None if causal else NOT_CAUSAL


def of_implementation(config: Any) -> Fallback | None:
    reason = replaced.in_attention(config._attn_implementation)
    return Fallback(reason) if reason else None


def of_direction(config: Any, arguments: dict[str, Any]) -> Fallback | None:
    asked = arguments.get("is_causal")
    return None if (getattr(config, "is_causal", True) if asked is None else asked) else NOT_CAUSAL


def of_masked_rows(decoder: Any, arguments: dict[str, Any], inputs: Any, labels_hidden: bool) -> Fallback | None:
    """Our kernels and SDPA give zeros to a query that sees no key. That changes the loss where padding has a label.

    The last pad before a left-padded text is such a query, and so is right padding beyond a sliding window.
    """
    config, mask = decoder.config, arguments.get("attention_mask")
    if config._attn_implementation != "eager" or (inputs is None and not labels_hidden):
        return None
    if hasattr(getattr(decoder.layers[0], "self_attn", None), "sinks"):  # which take all of such a query's weight
        return None
    if inputs is None:
        if not (is_matrix(mask) and may_wait_for(mask)):
            return None if mask is None or tokens_of(arguments) is None else MASKED_ROWS
        real = HostInputs(mask, None).values("mask")
    else:
        real, labelled = inputs.values("mask"), inputs.labelled()
        if real is None or labelled is None:
            return None
        latest = real[:, -labelled.shape[1] :]
        if latest.shape != labelled.shape or not (labelled & ~latest).any():
            return None
    batch = Batch(real.shape, torch.device("cpu"), real, None)
    return MASKED_ROWS if batch.fully_masked(getattr(config, "sliding_window", None)).any() else None


def is_beyond_sdpa(module: Any) -> bool:
    """Whether stock's code may leave out a part of what this attention module is to compute."""
    capped = module._liger_caps and module.attn_logit_softcapping is not None
    return capped or module._liger_sparse or hasattr(module, "sinks")


def of_module(
    module: Any, mask: Any, keywords: dict[str, Any], dropout: float, not_causal: Fallback | None = None
) -> Fallback | None:
    """For one attention module, whether it is called or the fused layer stands in for it."""
    if module._liger_sparse:
        return SPARSEMAX
    if asks_for(module.config, keywords, "output_attentions"):
        return SCORES
    if not are_plain(keywords.get("scaling"), keywords.get("softcap")):
        return ODD_SCALE
    if dropout:
        return DROPOUT
    return None if is_compact(mask) else not_causal or DENSE_MASK
