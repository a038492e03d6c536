"""Giving every run the experts that the reference chose.

Rounding decides between two experts whose scores nearly tie, in float32 too. One such choice moves the gradients as
far as a wrong formula would. Only the choice is replayed: the scores and their gradients are each run's own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Routing(TorchFunctionMode):
    """Records the choices of `topk` during one forward pass, or replays those that are `given`."""

    def __init__(self, real: Tensor, given: list[Tensor] | None = None) -> None:
        super().__init__()
        self.positions, self.real = real.numel(), real.flatten().nonzero()[:, 0]
        self.given = given
        self.choices: list[Tensor] = []
        self.replayed = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk) or not args or args[0].shape[:-1] != result.indices.shape[:-1]:
            return result
        call, indices = len(self.choices), result.indices
        self.choices.append(indices.flatten(0, -2) if indices.dim() > 1 else indices[None])
        if self.given is None or call >= len(self.given):
            return result
        given = self.given[call]
        if len(given) == self.positions and len(self.choices[call]) == len(self.real):  # this run dropped the padding
            given = given[self.real]
        if given.shape != self.choices[call].shape:
            return result
        self.replayed += 1
        given = given.reshape(indices.shape)
        return torch.return_types.topk((args[0].gather(-1, given), given))
