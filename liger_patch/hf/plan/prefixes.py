"""Whether rows that start with the same tokens compute them once."""

from typing import Any

from torch import nn

from liger_patch.hf.plan import padding, recurrence
from liger_patch.hf.plan.decisions import Fallback, expected, logged
from liger_patch.hf.read.inputs import asks_for

LEAST_SHARE = 0.1  # of the real tokens; below it, the copies of the keys cost about what is saved


def of_modules(modules: list[Any]) -> Fallback | None:
    for module in modules:
        share = module.p if isinstance(module, nn.Dropout) else vars(module).get("jitter_noise")
        if share and module.training:
            return logged("dropout or noise makes each row differ", "set lora_dropout and its like to 0")
        # A compiled attention module does not get the call, which has the copies.
        if module._compiled_call_impl is not None or "_orig_mod" in module._modules or "forward" in vars(module):
            return expected("a module is compiled, or placed by a device_map")
    return None


def of_call(decoder: Any, structure: Any, arguments: dict[str, Any]) -> Fallback | None:
    if structure.is_recurrent:
        return recurrence.PREFIXES
    if any(asks_for(decoder.config, arguments, name) for name in ("output_attentions", "output_hidden_states")):
        return expected("the call asks for attention weights or hidden states")
    embedding = decoder.embed_tokens
    if padding.of_modules(decoder, [("embed_tokens", embedding)]) or of_modules(list(embedding.modules())):
        return logged("the embedding is hooked or replaced, as by NEFTune, and may make each row differ")
    return padding.of_model(decoder, structure, False, decoder.training) or structure.prefixes
