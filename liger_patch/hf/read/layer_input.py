"""Gemma 4's per-layer input, whose modules hang on the layer itself."""

from typing import Any

from liger_patch.engine.blocks.layer_input import EMBEDDING, LayerInput
from liger_patch.engine.run import Unsupported
from liger_patch.hf.read.linear import group
from liger_patch.hf.read.mlp import activation_of, unknown_activation
from liger_patch.hf.read.module import Reader


def layer_input(reader: Reader, layer: Any) -> LayerInput:
    if reason := unknown_activation(layer):
        raise Unsupported(reason)
    gate, out = (group(reader, "layer", layer, child) for child in ("per_layer_input_gate", "per_layer_projection"))
    return LayerInput(EMBEDDING, gate, out, activation_of(layer))
