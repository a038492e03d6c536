"""Keys and values at fixed addresses, with their lengths on the device, as a CUDA graph needs them.

Each row holds its real tokens alone, the n-th in slot `n % size`. So a sliding layer is a ring as long as its window:
attention does not care about the order of its keys.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class LayerShape(NamedTuple):
    heads: int
    head_size: int
    window: int | None


class _Slots(NamedTuple):
    """One layer's `State`. The rotary kernel has stored the new keys and values by the time `update` is called."""

    slots: tuple[Tensor, ...]
    prompt: bool

    def update(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        layer, counts = self.slots
        return (k, v, None) if self.prompt else (layer[0], layer[1], counts)


class KVCache:
    """Its memory serves one batch after another, of whatever shape fits."""

    def __init__(self, shapes: Sequence[LayerShape], dtype: torch.dtype, device: torch.device) -> None:
        self.shapes, self.dtype, self.device = shapes, dtype, device
        self.memory = [torch.empty(0, dtype=dtype, device=device) for _ in shapes]
        self.layers: list[Any] = [None] * len(shapes)  # views, `[2,B,H,size,D]`
        self.moves = 0  # how often an address has changed
        self.shape = (0, 0)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.memory)

    def arrange(self, batch: int, capacity: int, keep: Tensor | None = None) -> None:
        """Make room for `capacity` tokens a row. `keep` has for each row the old one whose contents it takes."""
        if self.shape == (batch, capacity):
            return
        for index, (heads, size, window) in enumerate(self.shapes):
            shape = torch.Size((2, batch, heads, min(capacity, window or capacity), size))
            if self.layers[index] is not None and self.layers[index].shape == shape:
                continue
            before, self.layers[index] = None if keep is None else self.layers[index][:, keep], None
            if self.memory[index].numel() < shape.numel():
                self.moves += 1
                self.memory[index] = self.memory[index].new_empty(0)  # the old goes before the new comes
                self.memory[index] = self.memory[index].new_empty(shape.numel())
            self.layers[index] = self.memory[index][: shape.numel()].view(shape)
            if before is not None:
                self.layers[index][:, :, :, : before.shape[3]] = before
        self.shape = batch, capacity

    def state(self, index: int, counts: Tensor, prompt: bool) -> _Slots:
        """`counts` includes each row's newest tokens. Those of a `prompt` attend to each other, not to the cache."""
        return _Slots((self.layers[index], counts), prompt)

    def last(self, index: int, counts: Tensor, length: int) -> Tensor:
        """A layer's `[2,B,H,length,D]` in order, ending at each row's token `counts`, with zeros before its first."""
        layer = self.layers[index]
        tokens = (counts[:, None] + torch.arange(-length, 0, device=counts.device))[None, :, None, :, None]
        return layer.take_along_dim(tokens % layer.shape[3], 3).masked_fill_(tokens < 0, 0)
