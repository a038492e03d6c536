"""From the command's flags to the stock model that the user will train: its weights, in 4 bits or not, and adapters."""

from dataclasses import dataclass
from typing import Any

import torch

from liger_patch.hf.check import adapters, loading
from liger_patch.hf.check.errors import BadInput, require


@dataclass(frozen=True)
class Setup:
    source: str  # a model or an adapter
    fresh: bool = False
    layers: int | None = None
    base: str | None = None  # in place of the model that the adapter names
    lora: bool = False
    rank: int | None = None
    four_bit: bool = False


def build(setup: Setup, device: torch.device, dtype: torch.dtype, notes: list[str]) -> tuple[Any, dict[str, Any]]:
    """The model in training mode, and what it is made of. Flags and packages are checked before any model loads."""
    saved, asks_for_lora = adapters.read(setup.source, setup.fresh), setup.lora or setup.rank is not None
    if saved and asks_for_lora:
        raise BadInput(f"{setup.source!r} is an adapter, and has its own settings; leave out --lora and --lora-rank")
    if setup.base is not None and not saved:
        raise BadInput(f"--base is for an adapter, and {setup.source!r} has no adapter_config.json")
    source, config = saved.base(setup.base) if saved else (setup.source, loading.read_config(setup.source))
    base = loading.Base(source, config, setup.fresh, setup.four_bit)
    if base.four_bit:
        require("bitsandbytes", "a 4-bit model")
    if is_adapted := bool(saved or asks_for_lora or base.four_bit):  # 4-bit weights cannot be trained themselves
        require("peft", "LoRA")
    model = bare = base.load(setup.layers, device, dtype, notes)
    if is_adapted:
        model = saved.put_on(bare, base.is_cut, notes) if saved else adapters.with_lora(bare, setup.rank)
    return model.train(), {
        "class": type(bare).__name__,
        "weights": "fresh" if base.fresh else "pretrained",
        "four_bit": base.four_bit,
        "base_model": source if saved else None,
        "adapter": adapters.describe(model, bool(saved and saved.weights)) if is_adapted else None,
    }
