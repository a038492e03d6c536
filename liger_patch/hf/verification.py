"""The check that comes before any replacement: a tiny model of the same kind must give the same results with it.

A transformers release, or another plugin, that changes the maths then costs speed and not correctness.
"""

import copy
import dataclasses
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from liger_patch import log, registry
from liger_patch.hf import parts, sharding
from liger_patch.hf.families import Family
from liger_patch.hf.options import LAYER_PARTS, Options
from liger_patch.hf.rebinding import callees

TOLERANCE = 1e-4  # of a tensor's norm; fp32 rounding stays a hundred times lower
_TINY = {
    "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 32,
    "pad_token_id": None, "bos_token_id": None, "eos_token_id": None, "tie_word_embeddings": False,
    "output_attentions": False, "output_hidden_states": False, "return_dict": True, "_attn_implementation": "eager",
    "rms_norm_eps": 0.1, "_liger_probe": True,
}  # fmt: skip
# Set only where the real config uses them, to values that make a difference at this size.
_BITING = {"sliding_window": 3, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}
_NEEDS = {"layer": LAYER_PARTS, "padding_free": ("attention",)}

_verdicts: dict[Hashable, dict[str, str]] = {}


def is_probe(model: Any) -> bool:
    return getattr(model.config, "_liger_probe", False)


def failures(config: Any, family: Family, options: Options) -> dict[str, str]:
    """The parts that must be left alone, each with its reason."""
    # Sparsemax is meant to change the results, so its wiring is checked with softmax in its place.
    if options.attention_normalizer != "softmax":
        options = dataclasses.replace(options, attention_normalizer="softmax", attention=True, softmax=True)
    tiny = _shrunk(config)
    classes = [
        family.cls(suffix) for suffix in ("RMSNorm", "MLP", "Attention", "DecoderLayer", family.decoder, "ForCausalLM")
    ]
    code = tuple(function for cls in classes for function in (cls.forward, *callees(cls.forward).values()))
    key = (repr(vars(tiny)), code, options)
    if key not in _verdicts:
        with (
            sharding.outside_zero_init(),
            torch.device("cpu"),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            registry.references_only(),
            log.quiet(),
        ):
            # Two runs clear them all, nearly always: the fused layer would hide the parts that it stands in for.
            # Only if one fails is each part tried alone.
            groups = {options.parts, tuple(part for part in options.parts if part != "layer")}
            alone = options.parts if any(_fault(tiny, family, options, group) for group in groups) else ()
            faults: dict[str, str | None] = {}
            for part in alone:
                needed = _NEEDS.get(part, ())
                missing = next((f"it needs {each}" for each in needed if faults[each]), None)
                faults[part] = missing or _fault(tiny, family, options, (*needed, part))
        together = dict.fromkeys(alone, "together, the replacements differ from the stock model")
        _verdicts[key] = {part: fault for part, fault in faults.items() if fault} or together
    return _verdicts[key]


def _shrunk(config: Any) -> Any:
    tiny = copy.deepcopy(config)
    # The head size stays, as some rotary settings are lists of that length.
    tiny.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    for name, value in (_TINY | {k: v for k, v in _BITING.items() if getattr(config, k, None)}).items():
        setattr(tiny, name, value)
    kinds = sorted(set(getattr(config, "layer_types", None) or ()))
    tiny.num_hidden_layers = max(len(kinds), 2)  # two show what happens between layers
    if kinds:
        tiny.layer_types = (kinds * 2)[: tiny.num_hidden_layers]
    return tiny


def _fault(config: Any, family: Family, options: Options, names: tuple[str, ...]) -> str | None:
    try:
        model = _probe(config, family)
        expected = _results(model)
        parts.install(model, family, options, {part: parts.place(model, family, part) for part in names})
        actual = _results(model)
    except Exception as error:
        return f"the check against the stock model raised {type(error).__name__}: {error}"
    floor = 1e-2 * min(value.norm() for value in expected[:2])  # for gradients that are zero but for rounding
    error_share = torch.stack(
        [(a - e).norm() / (e.norm() + floor) for a, e in zip(actual, expected, strict=True)]
    ).max()
    return None if error_share <= TOLERANCE else f"on a tiny model it differs from the stock one by {error_share:.1e}"


def _probe(config: Any, family: Family) -> Any:
    """Built without storage and filled from a private generator, so that the user's random state is not touched."""
    with torch.device("meta"):
        model = family.cls("ForCausalLM")(config)
    generator = torch.Generator().manual_seed(0)
    for tensor in (*model.to_empty(device="cpu").float().parameters(), *model.buffers()):
        tensor.data.normal_(0, tensor.shape[1] ** -0.5 if tensor.dim() == 2 else 0.7, generator=generator)
    return model.eval()


def _results(model: Any) -> list[Tensor]:
    tokens, position = torch.arange(16).view(2, 8) * 5 % 32, torch.arange(8)
    real = torch.stack([position >= 2, position < 4])
    batches = (
        {"labels": tokens, "attention_mask": real.long()},
        {"labels": tokens, "position_ids": (position % 5)[None]},
        {"labels": tokens.masked_fill(~real | (position == 2), -100), "attention_mask": real.long()},  # can be dropped
    )
    outputs = [model(input_ids=tokens, use_cache=False, **batch) for batch in batches]
    loss = outputs[0].loss + outputs[1].loss + outputs[2].loss
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    logits = [output.logits.detach().clone() for output in outputs]
    with torch.no_grad():
        cache = model(input_ids=tokens[:, :5], use_cache=True)[1]
        continued = model(tokens[:, 5:], None, None, cache).logits
    return [loss.detach(), logits[0], logits[1], logits[2][real], continued, *gradients]
