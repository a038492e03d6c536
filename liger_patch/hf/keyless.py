"""Padding that sees no key and yet carries a label.

The last pad before a left-padded text does, and so does right padding beyond a sliding window when the labels are
the inputs. SDPA and our kernels give such a query zeros, while eager attention spreads it evenly over all keys. So
that a model loaded with eager attention keeps its loss, those queries go through the eager function as well.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

KEYWORD = "liger_keyless"  # transformers hands a model's unknown keywords down to its attention function


class Keyless:
    """Lives for one forward pass."""

    def __init__(self, labelled: Tensor, attention_mask: Tensor) -> None:
        padding = attention_mask[:, -labelled.shape[1] :].to(labelled.device) == 0
        # Such a query also reads the other pads, so its whole sequence has to follow the eager rule.
        self.sequences = (labelled & padding).any(1, keepdim=True)
        self.found: dict[Tensor, tuple[Tensor, Tensor]] = {}  # a mask -> its queries; finding them waits for the device

    def mend(self, out: Tensor, mask: Tensor, q: Tensor, keys: int, eager: Callable[[Tensor, Tensor], Any]) -> Tensor:
        """`out` is `[B,Q,H,D]` and `mask` compact. `eager` takes some of the queries and their additive mask."""
        if mask.shape[3] == 0:
            return out
        if mask not in self.found:
            wanted = ((mask[:, 0, :, 0] >= mask[:, 0, :, 1]) & self.sequences.to(mask.device)).int()
            self.found[mask] = wanted.topk(int(wanted.sum(1).max()))
        if self.found[mask][1].shape[1] == 0:
            return out
        wanted, queries = (x[:, :, None, None].expand(-1, -1, *out.shape[2:]) for x in self.found[mask])
        closed = q.new_full((1, 1, 1, keys), torch.finfo(q.dtype).min)
        spread, _ = eager(q.gather(2, queries.transpose(1, 2)), closed)
        return out.scatter(1, queries, spread.to(out.dtype).where(wanted == 1, out.gather(1, queries)))
