"""The table of supported vision towers."""

import sys
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

ROTARY_FUNCTION = "apply_rotary_pos_emb_vision"


class Tower(NamedTuple):
    package: str  # of `transformers.models`
    model: str  # the names of two of its classes
    attention: str
    packed: bool = True  # all images share one row of patches, cut by `cu_seqlens`, and have a rotary embedding
    scale: str = "scaling"  # the names of two attributes of its attention module
    dropout: str = "attention_dropout"

    @property
    def module(self) -> str:
        return f"transformers.models.{self.package}.modeling_{self.package}"

    def cls(self, name: str) -> Any:
        return getattr(sys.modules[self.module], name)


TOWERS = (
    Tower("qwen2_vl", "Qwen2VisionTransformerPretrainedModel", "VisionAttention"),
    Tower("qwen2_5_vl", "Qwen2_5_VisionTransformerPretrainedModel", "Qwen2_5_VLVisionAttention"),
    Tower("qwen3_vl", "Qwen3VLVisionModel", "Qwen3VLVisionAttention"),
    Tower("qwen3_vl_moe", "Qwen3VLMoeVisionModel", "Qwen3VLMoeVisionAttention"),
    Tower("qwen3_5", "Qwen3_5VisionModel", "Qwen3_5VisionAttention"),
    Tower("qwen3_5_moe", "Qwen3_5MoeVisionModel", "Qwen3_5MoeVisionAttention"),
    Tower("siglip", "SiglipVisionModel", "SiglipAttention", packed=False, scale="scale", dropout="dropout"),
)
_BY_CLASS = {(row.module, name): row for row in TOWERS for name in (row.model, row.attention)}


def row_of(cls: type) -> Tower | None:
    """For the class of a tower or of its attention, or a subclass of one."""
    return next(filter(None, (_BY_CLASS.get((each.__module__, each.__name__)) for each in cls.__mro__)), None)


def find_towers(model: nn.Module) -> tuple[list[Any], Tower] | None:
    """The tower below `model`, with any copies that PEFT trains in its place, and its row."""
    if getattr(getattr(model, "config", None), "vision_config", None) is None:
        return None
    towers = [module for module in model.modules() if isinstance(module, PreTrainedModel) and row_of(type(module))]
    return (towers, row) if towers and (row := row_of(type(towers[0]))) else None
