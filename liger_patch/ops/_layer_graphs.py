"""All of a small model's layers as two CUDA graphs, one for each pass. Not public.

The batch is laid out as one row and filled up to one of a few sizes, so that lengths which change every step share
their graphs. All graphs take their activations from one pool, and only one forward pass at a time may hold it.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from liger_patch.log import warn_once
from liger_patch.ops import _capture
from liger_patch.ops import _layer_passes as passes
from liger_patch.ops._decoder_layer import decoder_layer
from liger_patch.ops._dispatch import first_order_only
from liger_patch.ops._layer_passes import Call
from liger_patch.reference.layer import Positions

# Tokens times one layer's weights. Above this an H100 takes longer over a layer than Python takes to launch it.
MOST_WORK = 1e11
MOST_GRADIENT_BYTES = 2**29  # the graphs keep a second copy of these
MOST_RESTARTS = 4


def one_by_one(x: Tensor, calls: Sequence[Call]) -> Tensor:
    return functools.reduce(decoder_layer, calls, x)


class Replayer:
    """Runs one model's layers, on graphs from the second time that it sees the same parameters and settings."""

    def __init__(self) -> None:
        self.signature: Any = None
        self.graphs: _Graphs | None = None
        self.restarts = 0
        self.lock = threading.Lock()

    def worthwhile(self, tokens: int, weights: int) -> bool:
        """Ask before each training pass. One that is too large for graphs gets their memory back."""
        if tokens * weights > MOST_WORK:
            self._discard()
            return False
        return self.restarts < MOST_RESTARTS

    def release(self) -> None:
        self.graphs = None

    def run(self, types: Sequence[str], x: Tensor, calls: Sequence[Call]) -> Tensor:
        """Layers of different `types` never share their positions, though in some batches they could."""
        trained = [each for call in calls for each in call.parameters if each is not None and each.requires_grad]
        if not (trained or x.requires_grad) or sum(each.nbytes for each in trained) > MOST_GRADIENT_BYTES:
            self._discard()
            return one_by_one(x, calls)
        places: dict[tuple[Any, ...], int] = {}
        kinds = [places.setdefault((types[i], *map(_identity, c.positions)), len(places)) for i, c in enumerate(calls)]
        signature, size = (_capture.signature(x, calls), kinds), _capture.bucket(x.shape[0] * x.shape[1])
        with self.lock:
            busy = self.graphs is not None and self.graphs.claim() is not None
            if not busy and signature == self.signature:
                try:
                    self._prepare(x, calls, kinds, trained, size)
                except RuntimeError as error:  # most often no memory for a pool, where plain launches may still fit
                    self.restarts = MOST_RESTARTS
                    warn_once(f"CUDA graphs are given up, as their capture raised {type(error).__name__}")
                else:
                    return _Replayed.apply(x, self.graphs, calls, kinds, *trained)
            elif not busy:
                self._discard()
                self.signature = signature
        return one_by_one(x, calls)

    def _prepare(self, x: Tensor, calls: Sequence[Call], kinds: list[int], trained: list[Tensor], size: int) -> None:
        graphs, self.graphs = self.graphs, None  # dropped if the capture fails
        if graphs is None or graphs.capacity < size:
            del graphs  # a pool that grew with each larger size would keep the smaller blocks too, so it starts afresh
            graphs = _Graphs(x, calls, kinds, trained, size)
        graphs.prepare(size, calls, kinds, x.requires_grad)
        self.graphs = graphs

    def _discard(self) -> None:
        if self.graphs is not None:
            self.graphs, self.restarts = None, self.restarts + 1
            if self.restarts == MOST_RESTARTS:
                warn_once("CUDA graphs are given up, as the batches keep outgrowing them or the parameters keep moving")


def _identity(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


class _Graphs:
    """The graphs of every size up to `capacity`, and the buffers through which they are fed and read."""

    def __init__(
        self, x: Tensor, calls: Sequence[Call], kinds: list[int], trained: list[Tensor], capacity: int
    ) -> None:
        self.capacity, self.pool = capacity, _capture.new_pool()
        self.claim: Callable[[], Any] = lambda: None  # alive while a pass's activations are in the pool
        self.x = x.new_empty(capacity, x.shape[2])
        self.stream = torch.empty_like(self.x)  # in turn the output, its gradient and the input's gradient
        self.positions = {
            kind: Positions(
                *(angles.new_empty(1, capacity, angles.shape[2]) for angles in call.positions[:2]),  # type: ignore[union-attr,call-arg]
                x.new_empty(1, capacity, 2, dtype=torch.int32),
            )
            for kind, call in dict(zip(kinds, calls, strict=True)).items()
        }
        self.gradients = [each.new_empty(each.shape) for each in trained]
        self.replays: dict[int, tuple[Callable[[], None], Callable[[], None]]] = {}

    def prepare(self, size: int, calls: Sequence[Call], kinds: list[int], needs_input: bool) -> None:
        if size in self.replays:
            return
        views = {kind: Positions(*(each[:, :size] for each in whole)) for kind, whole in self.positions.items()}  # type: ignore[index]
        calls = [call._replace(positions=views[kind]) for call, kind in zip(calls, kinds, strict=True)]
        needs = [[each is not None and each.requires_grad for each in call.parameters] for call in calls]
        ends = list(itertools.accumulate(map(sum, needs), initial=0))
        x, stream, gradients, saved = self.x[:size], self.stream[:size], self.gradients, {}

        def forward() -> None:
            rows = x
            for index, call in enumerate(calls):
                saved[index], finish = passes.forward(rows, 1, call)
                rows = stream if index == len(calls) - 1 else torch.empty_like(x)
                finish(rows)
                del finish

        def backward() -> None:
            upstream: Any = stream
            for index in reversed(range(len(calls))):
                below = needs_input or ends[index] > 0
                upstream, found = passes.backward(upstream, saved[index], 1, calls[index], below, needs[index])
                if found := [each for each, needed in zip(found, needs[index], strict=True) if needed]:
                    torch._foreach_copy_(gradients[ends[index] : ends[index + 1]], found)
                if not below:
                    return
            stream.copy_(upstream)

        with torch.no_grad():
            self.replays[size] = _capture.capture(forward, self.pool), _capture.capture(backward, self.pool)

    def load(self, x: Tensor, calls: Sequence[Call], kinds: list[int], size: int) -> None:
        batch, length, _ = x.shape
        _fill(self.x, x, size)
        starts = torch.arange(0, batch * length, length, device=x.device, dtype=torch.int32)[:, None, None]
        for kind, call in dict(zip(kinds, calls, strict=True)).items():
            cos, sin, ranges = call.positions
            if ranges is None:
                ends = torch.arange(1, length + 1, device=x.device, dtype=torch.int32)
                ranges = torch.nn.functional.pad(ends[:, None], (1, 0))
            for buffer, values in zip(self.positions[kind], (cos, sin, ranges + starts), strict=True):
                _fill(buffer[0], values.expand(batch, -1, -1), size)  # type: ignore[index]


def _fill(buffer: Tensor, values: Tensor, size: int) -> None:
    """The filling is zeros: it sees no key, and adds nothing to any gradient."""
    tokens = values.shape[0] * values.shape[1]
    buffer[:tokens].view(values.shape).copy_(values)
    if tokens < size:
        buffer[tokens:size].zero_()


@dataclass
class _Claim:
    graphs: _Graphs


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, graphs: _Graphs, calls: Sequence[Call], kinds: list[int], *_: Tensor) -> Tensor:
        tokens = x.shape[0] * x.shape[1]
        parameters = [each for call in calls for each in call.parameters if each is not None]
        # Only a saved tensor leads to the graphs, so that a node which lives on in a kept loss holds nothing.
        ticket, claim = torch.empty(0), _Claim(graphs)
        vars(ticket)["claim"], graphs.claim = claim, weakref.ref(claim)
        ctx.save_for_backward(ticket, *parameters)
        ctx.size, ctx.addresses = _capture.bucket(tokens), list(map(Tensor.data_ptr, parameters))
        graphs.load(x, calls, kinds, ctx.size)
        graphs.replays[ctx.size][0]()
        return graphs.stream[:tokens].view(x.shape).clone()

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("the fused decoder layer")
        ticket, *parameters = ctx.saved_tensors
        if ctx.addresses != list(map(Tensor.data_ptr, parameters)):
            raise RuntimeError(
                "a parameter moved between the forward and the backward pass; patch with cuda_graphs=False"
            )
        graphs = ticket.claim.graphs
        _fill(graphs.stream, dout, ctx.size)
        graphs.replays[ctx.size][1]()
        dx = (
            graphs.stream[: dout.shape[0] * dout.shape[1]].view(dout.shape).clone() if ctx.needs_input_grad[0] else None
        )
        return dx, None, None, None, *(torch._foreach_mul(graphs.gradients, 1) if graphs.gradients else ())
