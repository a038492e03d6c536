"""Giving every run, in every pass, the experts that stock fp32 chose.

Rounding decides between two experts whose scores nearly tie, and one such choice moves a run as far as a wrong formula
would. Only the choice is replayed: the scores and their gradients are each run's own. What a run would have chosen is
kept too, and judged by `regret`.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from liger_patch.hf.check.routing import choosing


class Choice(NamedTuple):
    """One choice, by a router or by the balancing loss."""

    scores: Tensor  # [tokens, experts]
    own: Tensor  # [tokens, top]: what these scores select
    taken: Tensor  # what the model was given


@dataclass
class Pass:
    choices: list[Choice]
    mask: Tensor | None

    @functools.cached_property
    def _places(self) -> Tensor | None:
        """Found once for all runs, as it waits for the device."""
        return None if self.mask is None else self.mask.flatten().nonzero()[:, 0]

    def real(self, rows: Tensor) -> Tensor:
        """Without those of padding, unless the model has dropped them already."""
        return rows if self.mask is None or len(rows) != self.mask.numel() else rows[self._places]


class Routing:
    """The choices of one run: its own, or those of the `truth` if there is one."""

    def __init__(self, truth: "Routing | None" = None) -> None:
        self.truth = truth
        self.passes: list[Pass] = []

    @contextlib.contextmanager
    def forward(self, batch: dict[str, Tensor]) -> Iterator[None]:
        current = Pass([], batch.get("attention_mask"))
        true = self.truth.passes[len(self.passes)] if self.truth else None
        self.passes.append(current)

        def choose(scores: Tensor, own: Tensor) -> Tensor:
            taken, call = own, len(current.choices)
            if true:
                if call == len(true.choices):
                    raise RuntimeError(f"the model chose experts more often than stock's {call} times a pass")
                taken = true.choices[call].own
                taken = taken if len(taken) == len(own) else true.real(taken)
                if taken.shape != own.shape:
                    raise RuntimeError(f"the model chose {list(own.shape)} experts, and stock {list(taken.shape)}")
            current.choices.append(Choice(scores.clone(), own, taken))
            return taken

        with choosing(choose):
            yield
        if true and len(current.choices) < len(true.choices):
            raise RuntimeError(f"the model chose experts {len(current.choices)} times, and stock {len(true.choices)}")

    def backward(self) -> contextlib.AbstractContextManager[None]:
        """A checkpoint repeats calls of the last pass in another order. Each is known by its scores."""

        def choose(scores: Tensor, own: Tensor) -> Tensor:
            alike = [each for each in self.passes[-1].choices if each.scores.shape == scores.shape]
            return min(alike, key=lambda each: (each.scores - scores).abs().sum().item()).taken

        return choosing(choose)

    def regret(self) -> float:
        """How much worse the run's own choices are than the truth's, by the truth's scores.

        A near-tie costs next to nothing. Noise flips choices both more often and across wider gaps, so it is the root
        of the mean that grows in proportion to it, as the other distances do.
        """
        losses = []
        for ours, true in zip(self.passes, (self.truth or self).passes, strict=True):
            for choice, best in zip(ours.choices, true.choices, strict=True):
                # In one order, so that the same experts give the very same sum.
                wanted, got = (true.real(each.own).sort().values for each in (best, choice))
                scores = true.real(best.scores)
                losses.append((scores.gather(1, wanted) - scores.gather(1, got)).sum(1).abs())
        return torch.cat(losses).mean().sqrt().item()
