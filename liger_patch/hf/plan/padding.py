"""Whether a batch runs without its padding."""

from typing import Any

import torch
from torch import Tensor, nn

from liger_patch import registry
from liger_patch.hf.compat import sharding
from liger_patch.hf.compat.classes import is_attached, role_of, runs_ours
from liger_patch.hf.compat.inspection import has_only_framework_hooks, is_replica
from liger_patch.hf.plan import recurrence
from liger_patch.hf.plan.decisions import Fallback, expected, logged
from liger_patch.hf.read.attention import attentions_of, dropout_of
from liger_patch.hf.read.inputs import asks_for, cache_of, has_usual_shapes, may_wait_for, tokens_of
from liger_patch.ops.internal import autocast_dtype, largest_head

PEFT = ("peft.tuners.lora.", "peft.tuners.trainable_tokens.", "peft.tuners._buffer_dict", "peft.utils.other")
# Modules from these places treat each token alone, apart from our attention and the classes below.
_TOKEN_WISE = (
    *(f"torch.nn.modules.{name}" for name in ("linear", "container", "sparse", "normalization", "activation")),
    "torch.nn.modules.dropout",
    "torch.nn.utils.",
    "torch.distributed.",
    "torch._dynamo.",
    "transformers.",
    *PEFT,
    "bitsandbytes.",
)
_ACROSS_TOKENS = (
    nn.MultiheadAttention, nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.Softmax2d, nn.PReLU, nn.GroupNorm,
    nn.LocalResponseNorm, nn.Dropout1d, nn.Dropout2d,
)  # fmt: skip
_ALWAYS = "padding_free='always' drops it, if nothing reads the outputs there"
USED = logged("a loss has used the outputs at padded positions")


def of_modules(decoder: Any, pending: list[tuple[str, Any]]) -> Fallback | None:
    """Which of these named modules, or of those within them, may not treat each token alone."""
    for name, module in pending:
        if module is None:
            continue
        if not has_only_framework_hooks(module):
            return logged(f"{name} is hooked")
        if not is_known(module, decoder, _TOKEN_WISE) or isinstance(module, _ACROSS_TOKENS):
            return logged(f"{name} is a {type(module).__name__}, which may look across tokens")
        read = "conv1d" if role_of(module) == "delta" else None  # a delta layer only reads its convolution's weight
        pending += [(f"{name}.{key}", child) for key, child in module._modules.items() if key != read]
    return None


def is_known(module: nn.Module, decoder: Any, places: tuple[str, ...]) -> bool:
    """From one of the `places`, or a part of an added family that has been through the check against stock."""
    if is_attached(module):
        return runs_ours(module)
    cls = sharding.own_class(module)
    return cls.__module__.startswith(places) or (cls.__module__ == decoder.__module__ and "Rotary" in cls.__name__)


def of_head(model: Any, decoder: Any, arguments: dict[str, Any]) -> Fallback | None:
    """What may look at the decoder's output where there is no label, before the loss is taken."""
    if isinstance(arguments.get("logits_to_keep"), Tensor):
        return logged("logits_to_keep is a tensor")
    head = model._modules.get("lm_head")
    return of_modules(decoder, [("lm_head", getattr(head, "_orig_mod", head))])  # compiled or not


def of_model(decoder: Any, structure: Any, needs_padding: bool, training: bool) -> Fallback | None:
    if needs_padding:
        return USED
    if any(each._liger_sparse or (training and dropout_of(each)) for each in attentions_of(decoder)):
        return logged("attention forms its scores, for sparsemax or dropout")
    return structure.padding


def of_shapes(decoder: Any, arguments: dict[str, Any]) -> Fallback | None:
    """The call must be on whole sequences, and bring its tokens, mask and positions in the usual shapes."""
    if cache_of(arguments) is not None or builds_cache(decoder, arguments):
        two_way = getattr(decoder.config, "use_bidirectional_attention", None) in (True, "all")
        return expected("the call has a cache", _ALWAYS if two_way else "pass use_cache=False")
    tokens, ids, embeddings = tokens_of(arguments), arguments.get("input_ids"), arguments.get("inputs_embeds")
    usual = (
        (ids is None or embeddings is None)
        and isinstance(tokens, Tensor)
        and tokens.dim() == (2 if embeddings is None else 3)
        and tokens.numel() > 0
        and may_wait_for(tokens)
        and has_usual_shapes(arguments, *tokens.shape[:2])
    )
    if not usual:
        return expected("the mask or the positions are not one number a token")
    return _of_other_inputs(decoder, arguments)


def _of_other_inputs(decoder: Any, arguments: dict[str, Any]) -> Fallback | None:
    """What Qwen3-VL and Gemma 4 take besides, where it cannot move with the tokens."""
    ids, per_layer = arguments.get("input_ids"), arguments.get("per_layer_inputs")
    if isinstance(arguments.get("visual_pos_masks"), Tensor):
        return logged("the image features are added between the layers in an unusual way")
    if per_layer is not None and (ids is not None or per_layer.shape[:2] != tokens_of(arguments).shape[:2]):
        return expected("per_layer_inputs do not fit the tokens")
    if arguments.get("shared_kv_states") is not None or arguments.get("return_shared_kv_states"):
        return expected("the call brings or asks for the shared keys and values")
    kept = arguments.get("logits_to_keep") if "logits_to_keep" in decoder._liger_parameters else None
    return expected("the last layers run on the last positions alone") if isinstance(kept, int) and kept else None


def builds_cache(decoder: Any, arguments: dict[str, Any]) -> bool:
    given = arguments.get("use_cache")
    asked = getattr(decoder.config, "use_cache", False) if given is None else given
    if not (asked and decoder.gradient_checkpointing and decoder.training):
        return bool(asked)
    return not (_may_get_gradients(decoder) if given is None else torch.is_grad_enabled())


def spares_cache(decoder: Any, call: Any, arguments: dict[str, Any], two_way: bool) -> bool:
    """A training call with labels builds no cache unless it asks for one, so that its padding can be dropped.

    Nor does any call of a bidirectional model that is always to drop it, since nothing can continue such a cache.
    """
    trains = call.inputs is not None and call.has_labels and decoder.training
    return (
        bool(decoder._liger_drops_padding)
        and (trains or (two_way and decoder._liger_drops_padding == "always"))
        and arguments.get("use_cache") is None
        # Whether a checkpointing model builds one without gradients depends on transformers' version.
        and not (decoder.gradient_checkpointing and decoder.training)
        and builds_cache(decoder, arguments)
        and of_shapes(decoder, arguments | {"use_cache": False}) is None
    )


def of_call(decoder: Any, call: Any, state: Any, arguments: dict[str, Any]) -> Fallback | None:
    """For a call of the usual shapes. It needs no values, and so can be asked while the device is still busy."""
    x, targets = arguments["inputs_embeds"], call.inputs and call.inputs.given["targets"]
    if not decoder._liger_drops_padding:
        return expected("switched off")
    if asks_for(decoder.config, arguments, "output_attentions") or not (
        targets is None or targets.shape == x.shape[:2]
    ):
        return expected("the call asks for attention weights, or its labels are not one a token")
    if targets is None and state.labels_hidden and not has_only_framework_hooks(decoder):
        return logged("the decoder is hooked")
    known = call.ignores_padding and not asks_for(decoder.config, arguments, "output_hidden_states")
    if not known and decoder._liger_drops_padding != "always":
        if targets is None:
            return expected("no labels reached the decoder, so any position may be read", _ALWAYS)
        if not _is_watchable(decoder, arguments):
            return expected("the call gets no backward pass, or asks for hidden states", _ALWAYS)
    return call.head_reads_padding or of_model(decoder, call.structure, state.needs_padding, decoder.training)


def of_gain(decoder: Any, structure: Any, x: Tensor, tokens: int, keys: int) -> Fallback | None:
    """`tokens` and `keys` are those that would be left."""
    on_kernel = registry.all_on_triton(("attention",), x.device, autocast_dtype(x))
    if tokens == 0:
        return expected("the batch has no real token")
    if structure.is_recurrent and not recurrence.on_kernels(recurrence.mixers(decoder)[0], x):
        return expected("torch's recurrence would cost more on one long row")
    size = max((each.head_dim for each in attentions_of(decoder)), default=0)
    if registry.wants_references() or (on_kernel and size <= largest_head(autocast_dtype(x))):
        return None
    # torch's attention forms every score of the one long row. A score costs about 8 operations for each column of q,
    # and a token that is dropped saves at least 8 for each square of the hidden size.
    rows, length, hidden = x.shape
    added = (tokens * keys - rows * length**2) * decoder.config.num_attention_heads * size
    return None if added <= (rows * length - tokens) * hidden**2 else expected("torch's attention would cost more")


def _is_watchable(decoder: Any, arguments: dict[str, Any]) -> bool:
    """Whether a backward pass will show if anything used the dropped positions. A teacher model gets none."""
    if not _may_get_gradients(decoder) or asks_for(decoder.config, arguments, "output_hidden_states"):
        return False
    if is_replica(decoder):  # which lists no parameters
        return any(
            x.requires_grad for each in decoder.modules() for x in getattr(each, "_former_parameters", {}).values()
        )
    return arguments["inputs_embeds"].requires_grad or any(each.requires_grad for each in decoder.parameters())


def _may_get_gradients(decoder: Any) -> bool:
    """Now, or when the pass is repeated from the same seed, as in GradCache. Both must then draw the same dropout."""
    if torch.is_grad_enabled():
        return True
    return decoder.training and any(isinstance(x, nn.Dropout) and x.training and x.p for x in decoder.modules())
