"""Padding that sees no key and yet carries a label.

The last pad before a left-padded text does, and so does right padding beyond a sliding window when the labels are
the inputs. SDPA and our kernels give such a query zeros, while eager attention spreads it evenly over all keys. So
that a model loaded with eager attention keeps its loss, those queries go through the eager function as well.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from liger_patch.hf.layout import Layout
from liger_patch.hf.survey import Survey, is_matrix, upload

KEYWORD = "liger_keyless"  # transformers hands a model's unknown keywords down to its attention function
_waiting = contextvars.ContextVar[Any]("keyless", default=None)


class Keyless:
    """Lives for one forward pass. `sequences` is `[B,1]` flags of those that follow the eager rule, or None for all."""

    def __init__(self, sequences: Tensor | None) -> None:
        self.sequences = sequences
        self.found: dict[Tensor, tuple[Tensor, Tensor] | None] = {}  # by mask, as the search waits for the device

    def queries(self, mask: Tensor) -> tuple[Tensor, Tensor] | None:
        """Under a compact mask: `[B,n]` flags and the places that they belong to, or None if there is no such query."""
        if mask.shape[3] and mask not in self.found:
            wanted = (mask[:, 0, :, 0] >= mask[:, 0, :, 1]).int()
            wanted = wanted if self.sequences is None else wanted * self.sequences.to(mask.device)
            most = int(wanted.sum(1).max())
            self.found[mask] = wanted.topk(most) if most else None
        return self.found.get(mask)

    def mend(self, out: Tensor, mask: Tensor, q: Tensor, keys: int, eager: Callable[[Tensor, Tensor], Any]) -> Tensor:
        """`out` is `[B,Q,H,D]`. `eager` takes some of the queries and their additive mask."""
        if (found := self.queries(mask)) is None:
            return out
        wanted, places = (x[:, :, None, None].expand(-1, -1, *out.shape[2:]) for x in found)
        closed = q.new_full((1, 1, 1, keys), torch.finfo(q.dtype).min)
        spread, _ = eager(q.gather(2, places.transpose(1, 2)), closed)
        return out.scatter(1, places, spread.to(out.dtype).where(wanted == 1, out.gather(1, places)))


def find(config: Any, surveyed: Survey) -> Keyless | None:
    """None unless the batch has labelled padding, and a query that sees no key."""
    mask, targets = surveyed.given["mask"], surveyed.given["targets"]
    if not (is_matrix(mask) and is_matrix(targets)):
        return None
    labelled, real = surveyed.labelled(), surveyed.values("mask")
    latest = real[:, -labelled.shape[1] :]
    if latest.shape != labelled.shape or not (labelled & ~latest).any():
        return None
    # Such a query also reads the other pads, so its whole sequence has to follow the eager rule.
    sequences = (labelled & ~latest).any(1, keepdims=True)
    layout, window = Layout(real.shape, torch.device("cpu"), real, None), getattr(config, "sliding_window", None)
    return Keyless(upload(sequences, mask.device)) if layout.keyless(window).any() else None


@contextlib.contextmanager
def everywhere_in(decoder: Any) -> Iterator[None]:
    """Has all sequences follow the eager rule, since a user's code may change the mask on its way to `decoder`."""
    token = _waiting.set(decoder)
    try:
        yield
    finally:
        _waiting.reset(token)


def keywords_for(decoder: Any) -> dict[str, Keyless]:
    return {KEYWORD: Keyless(None)} if not torch.compiler.is_compiling() and _waiting.get() is decoder else {}
