"""What is trained: the families, layouts and methods, at the scale that the machine allows."""

import importlib.util
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from convergence import calming, models
from liger_patch.hf import families

LAYOUTS = ("dense", "padded", "packed")
# These train on every layout and by every method, with their real head sizes. The rest train on padded batches.
DENSE = {"llama": 64, "qwen2": 128, "qwen3": 128, "gemma": 256, "gemma2": 256, "gemma3_text": 256}
FAMILIES = tuple(dict.fromkeys((*DENSE, *families.FAMILIES)))
HYBRID = "qwen3_5"  # which also trains on packed batches
DEFAULT = (*DENSE, "qwen3_moe", HYBRID, "gemma4", "qwen3_vl")
EXPERTS = 8
RANK, ALPHA = 8, 16  # unequal, so that a scale left out shows


@dataclass(frozen=True)
class Method:
    layouts: tuple[str, ...]
    lora: bool = False
    reentrant: bool | None = None  # the kind of gradient checkpointing, or None for none
    cuda_graphs: bool = True
    families: tuple[str, ...] = tuple(DENSE)
    quantised: bool = False
    preference: bool = False  # DPO's loss is added, with the second half of a batch as the rejected answers


METHODS = {
    "full": Method(LAYOUTS),
    "lora": Method(("padded",), lora=True, reentrant=True),
    "checkpointed": Method(("packed",), reentrant=False, cuda_graphs=False),
    "qlora": Method(("padded",), lora=True, reentrant=False, families=("qwen3",), quantised=True),
    "dpo": Method(("paired",), families=("llama",), preference=True),
}
CAN_QUANTISE = importlib.util.find_spec("bitsandbytes") is not None


class Row(NamedTuple):
    family: str
    layout: str
    method: str

    @property
    def control_only(self) -> bool:
        others = ("padded", "packed") if self.family == HYBRID else ("padded",)
        return self.layout not in (METHODS[self.method].layouts if self.family in DENSE else others)


def rows(families: Iterable[str]) -> list[Row]:
    """Stock also runs on the layouts that the patched model does not, so that every bound rests on three controls."""
    return [
        Row(family, layout, name)
        for family in dict.fromkeys(families)
        for name, method in METHODS.items()
        if (family in method.families or name == "full") and (CAN_QUANTISE or not method.quantised)
        for layout in (LAYOUTS if method.lora else method.layouts + LAYOUTS[:2] * method.preference)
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
    calmed: bool = True
    lora_speedup: float = 1  # a factor on the learning rate of the runs with adapters


# At the plain rate, stock's loss falls by less than a tenth in 20 steps with adapters.
INTERPRETER = Scale("cpu", 20, 2, 48, 384, 32, 2, 16, 8, 5e-3, lora_speedup=2)
GPU = Scale("cuda", 200, 4, 384, 4096, 512, 4, None, 48, 2e-4)


def calming_for(family: str, scale: Scale) -> calming.Calming:
    return calming.of(family, scale.hidden, scale.device == "cuda") if scale.calmed else calming.NONE


def config_for(family: str, scale: Scale) -> Any:
    size = scale.head_size or DENSE.get(family, scale.hidden // scale.heads)
    sizes = models.Sizes(scale.vocabulary, scale.hidden, scale.heads, size, scale.window, EXPERTS)
    return models.config_for(family, sizes, **calming_for(family, scale).settings)
