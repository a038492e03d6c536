"""What is trained: every family, on every layout, at the scale that the machine allows."""

from dataclasses import dataclass
from typing import Any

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
