"""A decoder layer, by the steps in its family's row."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from liger_patch.engine.blocks import Block
from liger_patch.engine.layer import Layer, Step
from liger_patch.engine.run import Unsupported
from liger_patch.hf.families import StepNames
from liger_patch.hf.read.attention import attention
from liger_patch.hf.read.delta import delta
from liger_patch.hf.read.experts import experts, has_experts, mlp_beside_experts
from liger_patch.hf.read.layer_input import layer_input
from liger_patch.hf.read.mlp import mlp
from liger_patch.hf.read.module import Reader, dropout_share, number, require_plain
from liger_patch.hf.read.norm import norm

READERS: dict[str, Callable[[Reader, str, Any], Block]] = {
    "self_attn": attention,
    "attention with norms across heads": functools.partial(attention, norms_span_heads=True),
    "gated attention": functools.partial(attention, gated=True),
    "linear_attn": delta,
    "mlp": mlp,
}
# For blocks that have no module of their own. These are given the layer.
LAYER_READERS: dict[str, Callable[[Reader, Any], Block]] = {"per_layer_input_gate": layer_input}
_GAIN = "layer_scalar"


def layer(reader: Reader, module: Any) -> Layer:
    steps = [names for names in module._liger_steps if not names.optional or names.block in module._modules]
    if has_gain := hasattr(module, _GAIN):
        reader.fetchers.append(functools.partial(_gain, module._buffers))
    return Layer(tuple(_step(reader, module, names) for names in steps), _GAIN if has_gain else None)


def _gain(buffers: dict[str, Any]) -> dict[str, Tensor]:
    if type(gain := buffers.get(_GAIN)) is not Tensor or gain.requires_grad or gain.shape != (1,):
        raise Unsupported(f"{_GAIN} is trained, or is not a buffer of one number")
    return {_GAIN: gain}


def _step(reader: Reader, module: Any, names: StepNames) -> Step:
    children, kind = module._modules, names.reader or names.block
    if names.dropout and dropout_share(names.dropout, children[names.dropout]):
        raise Unsupported(f"{names.dropout} is active", "set its share to 0")
    if kind == "mlp" and has_experts(module):
        block, names = mlp_beside_experts(reader, module), names._replace(pre=None)
    else:
        block = _block(reader, module, names.block, kind)
    pre, post = (norm(reader, name, children.get(name)) if name else None for name in (names.pre, names.post))
    return Step(pre, block, post, number(names.scale, getattr(module, names.scale)) if names.scale else 1.0)


def _block(reader: Reader, module: Any, name: str, kind: str) -> Block:
    if kind in LAYER_READERS:
        return LAYER_READERS[kind](reader, module)
    if has_experts(child := module._modules[name]):
        return experts(reader, name, child)
    require_plain(name, child)
    return READERS[kind](reader, name, child)
