"""The check of an added family's source, for what no tiny model reaches.

A threshold on the length, a clamp, or a setting that happens to be idle all leave a name or a number in the code. So
code that we stand in for may use only those that the same code uses in the families that we know.
"""

import dis
import functools
import types
from collections.abc import Iterator
from typing import Any

from liger_patch.hf.compat.provenance import callees, undecorated
from liger_patch.hf.families import FAMILIES, Family

# The engine reads all that these have, whichever family an added one is like.
_UNDERSTOOD = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "smollm3")
_SHAPES = ("Model", "RotaryEmbedding", "DecoderLayer", "Attention", "GatedDeltaNet")  # these would notice a layout
# A part -> the ends of the names of the classes whose code it stands in for.
_CLASSES = {
    "rms_norm": ("RMSNorm",),
    "mlp": ("MLP",),
    "experts": ("Experts",),
    "delta_rule": ("GatedDeltaNet",),
    "gated_norm": ("RMSNormGated",),
    "layer": _SHAPES,
    "padding_free": _SHAPES,
}
# These move or cast values whatever they are, so the tiny model shows all that they do.
_HARMLESS = {"dtype", "to", "cat", "chunk", "flatten", "repeat_interleave", "stack", "gate_up_proj", "activation_fn"}
_CONSTANTS = ("LOAD_CONST", "RETURN_CONST", "LOAD_SMALL_INT")


def unknown(family: Family, part: str) -> str | None:
    """What the part's code uses and we do not know, if there is any such thing."""
    if not family.is_added:
        return None
    like: Any = family
    while like.is_added:
        like = like.like
    known = _known(like, part)
    for name, function in _functions(family, part).items():
        if strange := [word for word in dict.fromkeys(_words(function)) if word not in known and word not in _HARMLESS]:
            return f"{name} uses {', '.join(map(str, strange[:3]))}, whose effect no tiny model rules out"
    return None


@functools.cache
def _known(like: Family, part: str) -> set[Any]:
    families = (like, *(FAMILIES[name] for name in _UNDERSTOOD))
    return {word for each in families for function in _functions(each, part).values() for word in _words(function)}


def _functions(family: Family, part: str) -> dict[str, Any]:
    if name := {"rope": family.rotary_function, "attention": "eager_attention_forward"}.get(part):
        function = callees(family.cls("Attention").forward).get(name)
        return {name: function} if function else {}
    classes = filter(None, map(family.cls, _CLASSES.get(part, ())))
    methods = ("forward", "_norm", "_apply_gate")
    return {f"{cls.__name__}.{each}": getattr(cls, each) for cls in classes for each in methods if hasattr(cls, each)}


def _words(function: Any) -> Iterator[Any]:
    """Its global names, attributes and numbers. A helper beside it counts by its own words, and not by its name."""
    scope = (function := undecorated(function)).__globals__
    called = {name: undecorated(each) for name, each in callees(function).items()}
    helpers = {name: each for name, each in called.items() if getattr(each, "__globals__", None) is scope}
    pending = [each.__code__ for each in (function, *helpers.values())]
    for code in pending:
        yield from (name for name in code.co_names if name not in helpers)
        values = [each.argval for each in dis.get_instructions(code) if each.opname in _CONSTANTS]
        for value in values:
            if isinstance(value, types.CodeType):
                pending.append(value)
            elif isinstance(value, tuple | frozenset):
                values += [each for each in value if not isinstance(each, str)]  # those name a call's keywords
            elif type(value) in (int, float) or (isinstance(value, str) and value.isidentifier()):
                yield value
