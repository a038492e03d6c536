"""When a batch may run without its padding."""

from typing import Any

import numpy as np
import torch
from torch import nn

from liger_patch import registry
from liger_patch.hf import rotary, sharding
from liger_patch.hf.attachment import is_attached, runs_ours
from liger_patch.hf.attention import dropout_of
from liger_patch.hf.inspection import has_only_plumbing
from liger_patch.hf.layout import Layout
from liger_patch.log import warn_once
from liger_patch.ops._attention import LARGEST_HEAD

# Modules from these places treat each token alone, apart from our attention and the classes below.
_TOKEN_WISE = (
    *(f"torch.nn.modules.{name}" for name in ("linear", "container", "sparse", "normalization", "activation")),
    "torch.nn.modules.dropout",
    "torch.nn.utils.",
    "torch.distributed.",
    "torch._dynamo.",
    "transformers.",
    "peft.tuners.lora.",
    "peft.tuners.trainable_tokens.",
    "peft.utils.other",
    "bitsandbytes.",
)
_ACROSS_TOKENS = (
    nn.MultiheadAttention, nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.Softmax2d, nn.PReLU, nn.GroupNorm,
    nn.LocalResponseNorm, nn.Dropout1d, nn.Dropout2d,
)  # fmt: skip
_MOST_UNFUSED_TOKENS = 2048  # torch's attention forms a mask of tokens x tokens


def obstacle(decoder: Any) -> str | None:
    """Why the layers must see the batch in its own shape, if they must."""
    if vars(decoder).get("_liger_needs_padding"):
        return "a loss has used the outputs at padded positions"
    for layer in decoder.layers:
        attention = layer.self_attn
        if attention._liger_sparse or (attention.training and dropout_of(attention)):
            return "attention forms its scores, for sparsemax or dropout"
    return looks_across(decoder, [pair for pair in decoder._modules.items() if pair[0] != "embed_tokens"])


def looks_across(decoder: Any, pending: list[tuple[str, Any]]) -> str | None:
    """Which of these named modules, or of those within them, may not treat each token alone."""
    for name, module in pending:
        if module is None:
            continue
        if not has_only_plumbing(module):
            return f"{name} is hooked"
        if not is_known(module, decoder, _TOKEN_WISE) or isinstance(module, _ACROSS_TOKENS):
            return f"{name} is a {type(module).__name__}, which may look across tokens"
        pending += module._modules.items()
    return None


def is_known(module: nn.Module, decoder: Any, places: tuple[str, ...]) -> bool:
    """From one of the `places`, or a part of an added family that has been through the check against stock."""
    if is_attached(module):
        return runs_ours(module)
    cls = sharding.own_class(module)
    return cls.__module__.startswith(places) or (cls.__module__ == decoder.__module__ and "Rotary" in cls.__name__)


def apply(decoder: Any, layout: Layout, labelled: Any, positions: Any, dtype: torch.dtype) -> None:
    """Drop what nothing needs from `layout`, where that gives stock's loss and is a gain."""
    config, real = decoder.config, layout.real
    # Without labels, the last pad before a text is still kept: it predicts the text's first token.
    needed = ~real & (np.pad(real[:, 1:], ((0, 0), (0, 1))) if labelled is None else labelled)
    if (
        config._attn_implementation == "eager"
        and (needed & layout.keyless(getattr(config, "sliding_window", None))).any()
    ):
        warn_once("padding is kept where it has a label and sees no key, for eager attention's rule; load with 'sdpa'")
        return
    if rotary.follows_length(decoder):  # the largest position counts, whether it is padding or not
        needed.flat[layout.shape[1] - 1 if positions is None else positions.argmax()] = True
    tokens = int((real | needed).sum())
    on_kernel = (
        registry.all_on_triton(("attention",), layout.device, dtype)
        and decoder.layers[0].self_attn.head_dim <= LARGEST_HEAD
    )
    if 0 < tokens < real.size and (on_kernel or tokens <= _MOST_UNFUSED_TOKENS):
        layout.drop_padding(needed)


def give_up(decoder: nn.Module) -> None:
    """A gradient came for dropped positions. From the next call on, the results are stock's again."""
    vars(decoder)["_liger_needs_padding"] = True
    warn_once(
        "the loss uses outputs at padded positions without a label, which were zeros in this step and got no gradient; "
        "this model keeps its padding from now on, and padding_free=False does so from the start"
    )
