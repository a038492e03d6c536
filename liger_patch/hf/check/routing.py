"""Giving every run the experts that the reference chose.

Rounding decides between two experts whose scores nearly tie, in float32 too. One such choice moves the gradients as
far as a wrong formula would. Only the choice is replayed: the scores and their gradients are each run's own.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from liger_patch import hardware, kernels


class Routing:
    """Records the choices of one forward pass, or replays those that are `given`."""

    def __init__(self, real: Tensor, given: list[Tensor] | None = None) -> None:
        self.positions, self.real = real.numel(), real.flatten().nonzero()[:, 0]
        self.given = given
        self.choices: list[Tensor] = []
        self.replayed = 0

    def choose(self, scores: Tensor, own: Tensor) -> Tensor:
        self.choices.append(own)
        if self.given is None or len(self.choices) > len(self.given):
            return own
        given = self.given[len(self.choices) - 1]
        if len(given) == self.positions and len(own) == len(self.real):  # this run dropped the padding
            given = given[self.real]
        self.replayed += given.shape == own.shape
        return given if given.shape == own.shape else own


@contextlib.contextmanager
def choosing(choose: Callable[[Tensor, Tensor], Tensor]) -> Iterator[None]:
    """Routers take the experts that `choose` makes of their rows of scores and of their own choices.

    `topk` is intercepted in torch's dispatcher, below autograd and alike on every device. A `TorchFunctionMode`, or a
    hook on the routers, would make a patched model give up the fused layer. A CUDA graph would not come by here.
    """

    def topk(scores: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
        scores = scores.detach()
        values, own = scores.new_empty(0), scores.new_empty(0, dtype=torch.long)
        torch.topk(scores, k, dim, largest, sorted, out=(values, own))  # another overload, which is still torch's
        if not (scores.is_floating_point() and scores.dim() == 2 and dim in (1, -1)):
            return values, own
        taken = choose(scores, own).clone()
        return scores.gather(1, taken), taken

    def route(logits: Tensor, *settings: Any) -> Any:
        return ours(logits, *settings, choose(logits, ours(logits, *settings).chosen.long()).contiguous())

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.library._scoped_library("aten", "IMPL")).impl("topk", topk, "BackendSelect")
        if hardware.HAS_TRITON:
            ours: Any = kernels.experts.route
            stack.enter_context(mock.patch.object(kernels.experts, "route", route))
        yield
