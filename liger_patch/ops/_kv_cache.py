"""Keys and values at fixed addresses, with their lengths on the device, as a CUDA graph needs them. Not public.

Each row holds its real tokens alone, the n-th in slot `n % size`. So a sliding layer is a ring as long as its window:
attention does not care about the order of its keys.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from liger_patch import kernels
from liger_patch.ops._inference import attention
from liger_patch.ops._layer_passes import Call, heads_of, rotation_of
from liger_patch.reference.layer import K_WEIGHT


class KVCache:
    """Its memory serves one batch after another, of whatever shape fits."""

    def __init__(self, calls: Sequence[Call], windows: Sequence[int | None], device: torch.device) -> None:
        self.windows = windows
        self.heads = [
            (call.parameters[K_WEIGHT].shape[0] // call.settings.head_size, call.settings.head_size) for call in calls
        ]
        self.memory = [torch.empty(0, dtype=call.dtype, device=device) for call in calls]
        self.layers: list[Any] = [None] * len(calls)  # views, `[2,B,H,size,D]`
        self.moves = 0  # how often an address has changed
        self.shape = (0, 0)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.memory)

    def arrange(self, batch: int, capacity: int, keep: bool = False) -> None:
        """Make room for `capacity` tokens a row. `keep` carries the contents over, which no row has outgrown."""
        if self.shape == (batch, capacity):
            return
        for index, (window, (heads, size)) in enumerate(zip(self.windows, self.heads, strict=True)):
            shape = torch.Size((2, batch, heads, min(capacity, window or capacity), size))
            if self.layers[index] is not None and self.layers[index].shape == shape:
                continue
            before, self.layers[index] = self.layers[index].clone() if keep else None, None
            if self.memory[index].numel() < shape.numel():
                self.moves += 1
                self.memory[index] = self.memory[index].new_empty(0)  # the old goes before the new comes
                self.memory[index] = self.memory[index].new_empty(shape.numel())
            self.layers[index] = self.memory[index][: shape.numel()].view(shape)
            if before is not None:
                self.layers[index][:, :, :, : before.shape[3]] = before
        self.shape = batch, capacity

    def attend(self, counts: Tensor, prompt: bool, index: int, call: Call, qkv: Tensor) -> Tensor:
        """Store each row's newest tokens, which `counts` includes, and attend: within a `prompt`, or to the cache."""
        kernels.head_rope.forward(qkv, qkv, *rotation_of(call), self.layers[index], counts)
        q, k, v = heads_of(call, self.shape[0], qkv, qkv)
        if prompt:
            return attention(call, q, k, v)
        (k, v), scale, softcap = self.layers[index], call.settings.scale, call.settings.softcap
        return kernels.attention.attend_one(q, k, v, None, None, None, counts, None, None, scale, None, softcap)

    def last(self, index: int, counts: Tensor, length: int) -> Tensor:
        """A layer's `[2,B,H,length,D]` in order, ending at each row's token `counts`, with zeros before its first."""
        layer = self.layers[index]
        tokens = (counts[:, None] + torch.arange(-length, 0, device=counts.device))[None, :, None, :, None]
        return layer.take_along_dim(tokens % layer.shape[3], 3).masked_fill_(tokens < 0, 0)
