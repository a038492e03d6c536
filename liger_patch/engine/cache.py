"""What layers remember while they decode, at fixed addresses and with the lengths on the device, as a graph needs it.

Each row holds its real tokens alone, the n-th in slot `n % size`. So a sliding layer is a ring as long as its window:
attention does not care about the order of its keys. A recurrent layer has such a ring for its convolution, and a state.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Layout = tuple[tuple[int, ...], torch.dtype]  # of a tensor, whose second dimension is the batch


class _Slots(NamedTuple):
    """One layer's `State`. The rotary kernel has stored the new keys and values by the time `update` is called."""

    slots: tuple[Tensor, ...]
    prompt: bool

    def update(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        layer, counts = self.slots
        return (k, v, None) if self.prompt else (layer[0], layer[1], counts)


class _Recurrent(NamedTuple):
    slots: tuple[Tensor, ...]  # the ring, the states and the counts
    prompt: bool

    def after_prompt(self, inputs: Tensor) -> Tensor:
        """Keep the last of the convolution's `inputs` `[B,S,channels]`. Returns the place for the states."""
        (ring, states, counts), taps = self.slots, len(self.slots[0])
        last = F.pad(inputs[:, -taps:], (0, 0, max(taps - inputs.shape[1], 0), 0)).transpose(0, 1)
        ring.scatter_(0, _last_slots(counts, taps).expand_as(ring), last)
        return states


class LayerShape(NamedTuple):
    heads: int
    head_size: int
    window: int | None

    def layouts(self, batch: int, capacity: int, dtype: torch.dtype) -> list[Layout]:
        return [((2, batch, self.heads, min(capacity, self.window or capacity), self.head_size), dtype)]

    def state(self, tensors: list[Tensor], counts: Tensor, prompt: bool) -> Any:
        return _Slots((*tensors, counts), prompt)

    def last(self, tensors: list[Tensor], counts: Tensor, length: int) -> Tensor:
        """`[2,B,H,length,D]` in order, ending at each row's token `counts`, with zeros before its first."""
        tokens = (counts[:, None] + torch.arange(-length, 0, device=counts.device))[None, :, None, :, None]
        return tensors[0].take_along_dim(tokens % tensors[0].shape[3], 3).masked_fill_(tokens < 0, 0)


class RecurrentShape(NamedTuple):
    taps: int
    channels: int
    heads: int
    key_size: int
    value_size: int

    def layouts(self, batch: int, capacity: int, dtype: torch.dtype) -> list[Layout]:
        return [((self.taps, batch, self.channels), dtype), ((1, batch, *self[2:]), torch.float32)]

    def state(self, tensors: list[Tensor], counts: Tensor, prompt: bool) -> Any:
        return _Recurrent((tensors[0], tensors[1][0], counts), prompt)

    def last(self, tensors: list[Tensor], counts: Tensor) -> tuple[Tensor, Tensor]:
        """The convolution's last inputs `[B,channels,taps]` in order, and the states."""
        return tensors[0].take_along_dim(_last_slots(counts, self.taps), 0).permute(1, 2, 0), tensors[1][0]


def _last_slots(counts: Tensor, size: int) -> Tensor:
    return ((counts + torch.arange(size, device=counts.device)[:, None]) % size)[..., None]


class Cache:
    """Its memory serves one batch after another, of whatever shape fits."""

    def __init__(self, shapes: Sequence[LayerShape | RecurrentShape], dtype: torch.dtype, device: torch.device) -> None:
        self.shapes, self.dtype, self.device = shapes, dtype, device
        self.memory = [
            [torch.empty(0, dtype=x, device=device) for _, x in each.layouts(0, 0, dtype)] for each in shapes
        ]
        self.layers: list[list[Any]] = [[None] * len(each) for each in self.memory]  # views
        self.moves = 0  # how often an address has changed
        self.shape = (0, 0)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for each in self.memory for x in each)

    def arrange(self, batch: int, capacity: int, keep: Tensor | None = None) -> None:
        """Make room for `capacity` tokens a row. `keep` has for each row the old one whose contents it takes."""
        if self.shape == (batch, capacity):
            return
        for kind, memory, views in zip(self.shapes, self.memory, self.layers, strict=True):
            for place, (sizes, _) in enumerate(kind.layouts(batch, capacity, self.dtype)):
                if views[place] is not None and views[place].shape == sizes:
                    continue
                before, views[place], count = None if keep is None else views[place][:, keep], None, math.prod(sizes)
                if len(memory[place]) < count:
                    self.moves += 1
                    memory[place] = memory[place].new_empty(0)  # the old goes before the new comes
                    memory[place] = memory[place].new_empty(count)
                views[place] = memory[place][:count].view(sizes)
                if before is not None:
                    views[place][tuple(map(slice, before.shape))] = before
        self.shape = batch, capacity

    def state(self, index: int, counts: Tensor, prompt: bool) -> Any:
        """`counts` includes each row's newest tokens. Those of a `prompt` attend to each other, not to the cache."""
        return self.shapes[index].state(self.layers[index], counts, prompt)
