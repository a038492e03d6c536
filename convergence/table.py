"""What is trained: every family, on every layout and by every method, at the scale that the machine allows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import AutoConfig

LAYOUTS = ("dense", "padded", "packed")

# The caps are far below the released models', which would hardly bend the small scores of a young model.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"head_dim": 64},
    "qwen2": {"head_dim": 128},
    "qwen3": {"head_dim": 128},
    "gemma": {"head_dim": 256},
    "gemma2": {"head_dim": 256, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 12.0},
    "gemma3_text": {"head_dim": 256},
}
WINDOWED = ("gemma2", "gemma3_text")
RANK, ALPHA = 8, 16  # unequal, so that a scale left out shows


@dataclass(frozen=True)
class Method:
    layouts: tuple[str, ...]
    lora: bool = False
    reentrant: bool | None = None  # the kind of gradient checkpointing, or None for none
    cuda_graphs: bool = True


METHODS = {
    "full": Method(LAYOUTS),
    "lora": Method(("padded",), lora=True, reentrant=True),
    "checkpointed": Method(("packed",), reentrant=False, cuda_graphs=False),
}


class Row(NamedTuple):
    family: str
    layout: str
    method: str

    @property
    def control_only(self) -> bool:
        return self.layout not in METHODS[self.method].layouts


def rows(families: list[str]) -> list[Row]:
    """Stock LoRA also runs on the layouts that patched LoRA does not, so that its bounds too rest on three controls."""
    return [
        Row(family, layout, name)
        for family in dict.fromkeys(families)
        for name, method in METHODS.items()
        for layout in (LAYOUTS if method.lora else method.layouts)
    ]


@dataclass(frozen=True)
class Scale:
    device: str
    steps: int
    batch: int
    length: int
    vocabulary: int
    hidden: int
    heads: int
    head_size: int | None  # None for the family's real one
    window: int
    learning_rate: float


INTERPRETER = Scale("cpu", 20, 2, 48, 384, 32, 2, 16, 8, 5e-3)
GPU = Scale("cuda", 200, 4, 384, 4096, 512, 4, None, 48, 2e-4)


def config_for(family: str, scale: Scale) -> Any:
    settings = FAMILIES[family] | ({"head_dim": scale.head_size} if scale.head_size else {})
    if family in WINDOWED:
        settings |= {"sliding_window": scale.window, "layer_types": ["sliding_attention", "full_attention"]}
        settings["query_pre_attn_scalar"] = settings["head_dim"]
    return AutoConfig.for_model(
        family,
        vocab_size=scale.vocabulary,
        hidden_size=scale.hidden,
        intermediate_size=3 * scale.hidden,
        num_hidden_layers=2,
        num_attention_heads=scale.heads,
        num_key_value_heads=scale.heads // 2,
        initializer_range=scale.hidden**-0.5,
        **settings,
    )
