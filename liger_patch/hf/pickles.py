"""The names by which pickles refer to this package. They stay, wherever the code moves.

A pickled module is its stock class, a recipe of plain values, and its attributes. Format 1, which 0.3.2 and earlier
releases wrote, names the private modules of that time instead, and a function in place of each recipe's role.
"""

import sys
import types
from typing import Any

from torch import nn

from liger_patch.hf.compat.provenance import reads
from liger_patch.hf.families import PRE_NORM, SANDWICH
from liger_patch.hf.install.swap import blank
from liger_patch.hf.options import Options
from liger_patch.hf.plan.state import Record, State

for _each in (blank, Options, Record, State):
    _each.__module__ = __name__


def _blank_of_format_1(stock: Any, recipe: tuple[Any, ...]) -> nn.Module:
    role, *settings = recipe
    if role == "layer":  # it had one of two shapes, by the norms that it has
        steps = SANDWICH if reads(stock, "pre_feedforward_layernorm") else PRE_NORM
        settings = [settings[0] if settings else True, tuple(map(tuple, steps))]
    return blank(stock, (role, *settings))


# `options.Options` is still where it was.
_FORMAT_1: dict[str, dict[str, Any]] = {
    "attachment": {"_blank": _blank_of_format_1},
    "attention": {"attention_members": "attention"},
    "decoder": {"decoder_members": "decoder"},
    "decoder_layer": {"layer_members": "layer"},
    "delta": {"decay_gate_members": "delta", "gated_norm_members": "gated_norm"},
    "experts": {"experts_members": "experts", "router_members": "router"},
    "head": {"causal_lm_members": "head"},
    "layers": {"norm_members": "rms_norm", "mlp_members": "mlp"},
    "masks": {"decoder_members": "decoder"},
    "patcher": {"Record": Record},
}

# Unpickling imports `liger_patch.hf`, and so this file, before it looks for the module that it was asked for.
for _name, _contents in _FORMAT_1.items():
    _module = sys.modules[f"liger_patch.hf.{_name}"] = types.ModuleType(f"liger_patch.hf.{_name}")
    vars(_module).update(_contents)
