"""Which keys each token of a batch sees, and where the tokens go when the padding is dropped."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from liger_patch.engine.prefixes import Copies


def upload(values: Any, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for the device."""
    x = torch.from_numpy(np.ascontiguousarray(values))
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)


class Batch:
    """Takes the place of the attention mask for one call without a cache. Its arrays are numpy's, `[B,S]`."""

    sees_ahead = False  # attention is bidirectional

    def __init__(self, shape: tuple[int, int], device: torch.device, real: Any, starts: Any) -> None:
        """`real` is None without padding. `starts` is where each token's document starts, or None for one a row."""
        self.shape, self.device, self.real, self.starts = shape, device, real, starts
        self.token_index: Any = None  # flat indices, once the padding is dropped
        self.copies: Copies | None = None  # if rows share a prefix
        self.origins: Any = None  # [B,1]: where each row's first real token is among the keys
        if real is not None:
            self.before = np.pad(real.cumsum(1), ((0, 0), (1, 0)))  # how many real tokens precede each position
            self.origins = real.argmax(1)[:, None]

    def has_holes(self) -> bool:
        return self.real is not None and bool(((np.diff(self.real.astype(np.int8), prepend=0) == 1).sum(1) > 1).any())

    def counts(self) -> Tensor:
        """How many real tokens each row has."""
        return upload(self.before[:, -1], self.device)

    def document_ends(self) -> Any:
        """Where each token's document ends."""
        return np.stack([row.searchsorted(row, "right") for row in self.starts])

    def fully_masked(self, window: int | None) -> Any:
        """The positions that see no key."""
        lo, hi = self._among_keys(*self._causal(window))
        return lo >= hi

    def drop_padding(self, needed: Any, owners: Any = None) -> None:
        """Lay the real tokens out in one row. Padding that is `needed` follows its sequence, as queries alone.

        With the `owners` of shared prefixes, that is the layout of the keys, and the tokens are the owners among them.
        """
        kept = np.flatnonzero(self.real | needed)
        order = 2 * (kept // self.shape[1]) + ~self.real.ravel()[kept]
        self.token_index, counts = kept[np.argsort(order, kind="stable")], (self.real | needed).sum(1)
        self.origins = (counts.cumsum() - counts)[:, None]
        self.index = self.key_index = upload(self.token_index, self.device)
        if owners is not None:
            keys, rank = self.token_index, np.empty_like(owners)
            self.token_index = keys[owners[keys] == keys]
            rank[self.token_index] = np.arange(len(self.token_index))
            source = rank[owners[keys]]
            parts = source, source.argsort(kind="stable"), np.pad(np.bincount(source).cumsum(), (1, 0))
            self.index = upload(self.token_index, self.device)
            self.copies = Copies(*upload(np.concatenate(parts), self.device).split([*map(len, parts)]))

    def mask(self, window: int | None) -> Tensor:
        """The compact mask."""
        batch, length = self.shape
        if self.real is None and self.starts is None and (window is None or window >= length):
            return torch.empty(batch, 1, length, 0, dtype=torch.int32, device=self.device)
        if self.real is None and self.starts is None:  # made on the device, so that a dense batch waits for nothing
            hi = torch.arange(1, length + 1 + -length % 8, dtype=torch.int32, device=self.device)
            return torch.stack([(hi - window).clamp(min=0), hi], 1)[:length].expand(batch, 1, -1, -1)  # type: ignore[operator]
        return self.mask_between(*self._causal(window))

    def mask_between(self, lo: Any, hi: Any) -> Tensor:
        """The compact mask in which each query sees the real tokens between these places of its row."""
        ranges = np.stack(self._among_keys(*(np.broadcast_to(x, self.shape) for x in (lo, hi))), 2).astype(np.int32)
        ranges = ranges if self.token_index is None else ranges.reshape(1, -1, 2)[:, self.token_index]
        # Rows start 64 bytes apart, or Triton would compile a second kernel for the lengths at which they do not.
        queries = ranges.shape[1]
        return upload(np.pad(ranges, ((0, 0), (0, -queries % 8), (0, 0))), self.device)[:, None, :queries]

    def _causal(self, window: int | None) -> tuple[Any, Any]:
        hi = np.broadcast_to(np.arange(1, self.shape[1] + 1), self.shape)
        return np.maximum(0 if self.starts is None else self.starts, hi - (window or self.shape[1])), hi

    def _among_keys(self, lo: Any, hi: Any) -> tuple[Any, ...]:
        if self.real is None:
            return lo, hi
        return tuple(self.origins + np.take_along_axis(self.before, x, 1) for x in (lo, hi))

    def flattened(self, x: Tensor) -> Tensor:
        """`[1 or B,S,...]` as `[1,kept,...]`."""
        return _Moved.apply(x.expand(*self.shape, *x.shape[2:]), self.index, self.shape, False, None)

    def restored(self, x: Tensor, on_lost_gradient: Callable[[], None]) -> Tensor:
        """`[1,kept,H]` as `[B,S,H]`, with zeros for what was dropped. A gradient that comes for those is reported."""
        x = x if self.copies is None else self.copies.spread(x.squeeze(0))[None]
        return _Moved.apply(x, self.key_index, self.shape, True, on_lost_gradient)


class _Moved(torch.autograd.Function):
    """Each direction is the other's gradient. Autograd's own would add with atomics, and could not watch the rest."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, shape: Any, restore: bool, on_lost_gradient: Any) -> Tensor:
        ctx.index, ctx.shape, ctx.restore, ctx.on_lost_gradient = index.to(x.device), shape, restore, on_lost_gradient
        if not restore:
            return x.flatten(0, 1).index_select(0, ctx.index)[None].detach()
        out = x.new_zeros(*shape, *x.shape[2:])
        out.flatten(0, 1).index_copy_(0, ctx.index, x[0])
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.restore:
            _watch(upstream, ctx.index, ctx.on_lost_gradient)
        return _Moved.apply(upstream, ctx.index, ctx.shape, not ctx.restore, lambda: None), None, None, None, None


def _watch(upstream: Tensor, index: Tensor, on_lost_gradient: Callable[[], None]) -> None:
    """The answer is read when the backward pass ends, by which time it costs no wait."""
    lost = (torch.linalg.vector_norm(upstream, torch.inf, -1).flatten().index_fill(0, index, 0) > 0).any()
    answer = lost.to("cpu", non_blocking=lost.is_cuda)
    arrival = torch.cuda.current_stream(lost.device).record_event() if lost.is_cuda else None

    def read() -> None:
        if arrival is not None:
            arrival.synchronize()
        if answer:
            on_lost_gradient()

    torch.autograd.Variable._execution_engine.queue_callback(read)
