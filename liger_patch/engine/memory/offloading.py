"""Holding the layers' inputs in pinned host memory between the two passes.

A layer's input leaves while that layer computes, and returns during the backward pass of the layer after it. Each pass
of a layer ends by making the GPU wait for its copy, so no tensor is freed or read while the other stream has it.
"""

import functools
import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from liger_patch.engine.blocks import tiled
from liger_patch.engine.call import LayerCall
from liger_patch.engine.memory import free
from liger_patch.engine.memory.saving import Held, Saving

# torch rounds pinned memory up to a power of two. Pages of one such size waste none, and serve batches of any size.
PAGE_BYTES = 2**25
HOST_MARGIN = 2**31  # is left to everything else

_idle_pages: dict[torch.device, list[Tensor]] = {}  # by the device whose stream of copies may still be using them


class Offload:
    """One forward pass's."""

    def __init__(self, layers: int) -> None:
        self.layers, self.seen = layers, 0
        self.last: weakref.ref[Offloaded] | None = None
        self.offloaded = self.nbytes = 0

    def prepare(self, x: Tensor, call: LayerCall) -> LayerCall:
        self.seen += 1
        layer = call.layer.tiled if x.shape[0] * x.shape[1] > tiled.TOKENS else call.layer
        return replace(call, layer=layer, recompute=True, saving=Offloaded(self, self.layers - self.seen))

    def held(self) -> Held:
        return Held(self.seen, self.nbytes, offloaded=self.offloaded)


class Offloaded(Saving):
    """One layer's input. That of the last layer stays, as it is needed first."""

    def __init__(self, offload: Offload, later_layers: int) -> None:
        self.offload, self.later_layers = offload, later_layers
        self.previous = offload.last and offload.last()
        self.pages: list[Tensor] = []
        self.fetched: Tensor | None = None
        self.copying: torch.device | None = None

    def store_input(self, x: Tensor) -> Tensor:
        self.shape, self.dtype, self.device = x.shape, x.dtype, x.device
        self.offload.last = weakref.ref(self)
        if self.later_layers <= 0:
            return x
        if not self.pages:
            self.pages = _take_pages(x, self.later_layers)
            weakref.finalize(self, _return_pages, x.device, self.pages)
            self.offload.offloaded += 1
            self.offload.nbytes += x.nbytes
        self._copy([(page, part) for part, page in self._parts(x)], x.device)
        return x.new_empty(0)

    def load_input(self, saved: Tensor) -> Tensor:
        if self.pages and self.fetched is None:  # the layer after it was not fused, or is on another device
            self.fetched = self._fetch(self)
            self.settle()
        x, self.fetched = saved if self.fetched is None else self.fetched, None
        if (previous := self.previous) and previous.pages and previous.device == x.device:
            previous.fetched = self._fetch(previous)
        return x

    def settle(self) -> None:
        if self.copying is not None:
            torch.cuda.current_stream(self.copying).wait_stream(_copy_stream(self.copying))
            self.copying = None

    def _fetch(self, owner: "Offloaded") -> Tensor:
        x = torch.empty(owner.shape, dtype=owner.dtype, device=owner.device)
        self._copy(owner._parts(x), x.device)
        return x

    def _parts(self, x: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The bytes of `x`, each run with its place on the host."""
        parts = x.view(-1).view(torch.uint8).split(PAGE_BYTES)
        return [(part, page[: len(part)]) for part, page in zip(parts, self.pages, strict=True)]

    def _copy(self, targets_and_sources: list[tuple[Tensor, Tensor]], device: torch.device) -> None:
        stream = _copy_stream(device) if device.type == "cuda" else None
        if stream is not None:
            self.copying = device
            stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            for target, source in targets_and_sources:
                target.copy_(source, non_blocking=True)


def release() -> None:
    """Give the pages that no pass is using back to the system."""
    pinned = any(device.type == "cuda" for device in _idle_pages)
    _idle_pages.clear()
    if pinned:
        torch._C._host_emptyCache()


def _take_pages(x: Tensor, inputs: int) -> list[Tensor]:
    """Pages for `x`, if there is room for that many `inputs` like it. So the first layer finds a shortage."""
    count, idle = -(-x.nbytes // PAGE_BYTES), _idle_pages.setdefault(x.device, [])
    missing = (count * inputs - len(idle)) * PAGE_BYTES
    if missing > 0 and (available := free.on_host()) is not None and missing > available - HOST_MARGIN:
        room = max(available - HOST_MARGIN, 0) + len(idle) * PAGE_BYTES
        raise MemoryError(
            f"activation_memory='offload' needs {count * inputs * PAGE_BYTES / 2**30:.1f} GiB of host memory for "
            f"{len(x):,} tokens in {x.dtype}, and {room / 2**30:.1f} GiB are free; "
            f"use at most about {room // PAGE_BYTES // inputs * PAGE_BYTES // x[0].nbytes:,} tokens in a step"
        )
    new = functools.partial(torch.empty, PAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=x.is_cuda)
    return [idle.pop() if idle else new() for _ in range(count)]


def _return_pages(device: torch.device, pages: list[Tensor]) -> None:
    _idle_pages.setdefault(device, []).extend(pages)


@functools.cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
