"""A decoder layer, by the steps in its family's row."""

import functools
from collections.abc import Callable
from typing import Any

from liger_patch.engine.blocks import Block
from liger_patch.engine.layer import Layer, Step
from liger_patch.engine.run import Unsupported
from liger_patch.hf.families import StepNames
from liger_patch.hf.read.attention import attention
from liger_patch.hf.read.delta import delta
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


def layer(reader: Reader, module: Any) -> Layer:
    steps = [names for names in module._liger_steps if not names.optional or names.block in module._modules]
    return Layer(tuple(_step(reader, module, names) for names in steps))


def _step(reader: Reader, module: Any, names: StepNames) -> Step:
    children = module._modules
    require_plain(names.block, children[names.block])
    if names.dropout and dropout_share(names.dropout, children[names.dropout]):
        raise Unsupported(f"{names.dropout} is active", "set its share to 0")
    pre, post = (norm(reader, name, children.get(name)) if name else None for name in (names.pre, names.post))
    block = READERS[names.reader or names.block](reader, names.block, children[names.block])
    return Step(pre, block, post, number(names.scale, getattr(module, names.scale)) if names.scale else 1.0)
