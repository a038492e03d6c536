"""Every setting that keeps a fresh model from training chaotically. Each applies to all arms alike.

Without them two stock fp32 runs that start 1e-7 apart end far past the fp32 bound, and no bound could tell a fault from
chance. One step cannot magnify rounding so, and `comparison` also takes one without these settings.
"""

from typing import Any, NamedTuple

import torch
from torch import nn

from liger_patch.hf.families import FAMILIES


class Calming(NamedTuple):
    settings: dict[str, Any]  # of the language model's config
    small_queries: bool  # whether the query norm starts at `head_size ** -0.5`

    def __bool__(self) -> bool:
        return bool(self.settings) or self.small_queries

    def initialise(self, model: nn.Module) -> None:
        for name, parameter in model.named_parameters():
            if self.small_queries and "q_norm" in name:
                torch.nn.init.constant_(parameter, len(parameter) ** -0.5)


NONE = Calming({}, False)


def of(family: str, hidden: int, on_gpu: bool) -> Calming:
    settings: dict[str, Any] = {}
    if FAMILIES[family].cls("GatedDeltaNet"):  # a young delta layer normalises outputs that are nearly zero
        settings["rms_norm_eps"] = 0.01
    if family.startswith(("gemma3n", "gemma4")) and on_gpu:  # narrow per-layer inputs are gated and then normalised
        settings["hidden_size_per_layer_input"] = hidden // 2
    if family == "granite":  # the tests' model divides its logits by 3
        settings["logits_scaling"] = 1.25
    # Gemma 3n and 4 do not scale their scores. In 3n that matters only with a GPU run's large heads.
    return Calming(settings, family.startswith("gemma4") or (family == "gemma3n" and on_gpu))
