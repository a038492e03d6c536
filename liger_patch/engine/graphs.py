"""Training on CUDA graphs, two for each layer, so that a small model does not wait for Python.

The batch is laid out as one row and filled up to one of a few sizes, so that lengths which change every step share
their graphs. Those take their activations from one pool, in the order of their capture, which a forward pass holds
until its backward pass. A second pass before then gets graphs and a pool of its own.

A layer takes and returns ordinary tensors, so anything may happen between two layers. Where the caller knows that
nothing does, a span of layers shares one autograd node, and hands its buffers on without copies.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_patch.engine import capture
from liger_patch.engine.blocks import Delta
from liger_patch.engine.call import LayerCall, fingerprint, run_layer
from liger_patch.engine.linear import FP8Group
from liger_patch.engine.memory.keeping import Budget, Pooled
from liger_patch.engine.prefixes import Copies
from liger_patch.engine.run import Positions
from liger_patch.ops.internal import first_order_only

# Tokens times one layer's weights. Above this an H100 takes longer over a layer than Python takes to launch it.
MOST_WORK = 1.4e11
RECOMPUTED_ADAPTERS = 3  # times as much for a checkpointed layer with adapters, which has that many more launches
RECOMPUTED_DELTA_ADAPTERS = 4.5  # for such a layer of a hybrid, which has more still
FP8_CASTS = 3.5  # added to either, as such a layer has twice the launches and its products take less time
USUAL_EXPERTS = 8  # of a stack of them, that one token takes
MOST_POOLS = 3  # for passes that share one backward pass, such as an anchor's, a positive's and a negative's
MOST_GRADIENT_BYTES = 2**27  # of one layer, as they are copied twice on their way out of a graph
MOST_RESTARTS = 4
WELL_USED = 100  # passes, after which graphs have paid for the restarts before them
_WATCHED = "the decoder skipped a layer, or changed its hidden states between two; patch with cuda_graphs=False"
_MAIN = ""  # the name of a layer's own input and output, among the side ones


class Size(NamedTuple):
    tokens: int
    copies: int  # of keys, if rows share a prefix. Spare ones cost next to nothing, so there are few such sizes.

    @classmethod
    def holding(cls, tokens: int, copies: Copies | None) -> "Size":
        size = capture.bucket(tokens)
        return cls(size, 0 if copies is None else size << (len(copies.source) // size).bit_length())


class TrainingGraphs:
    """One model's graphs. They are captured once a forward pass makes the same calls as the one before it."""

    def __init__(self) -> None:
        self.templates: list[_Template] = []
        self.captured: list[_Captured] = []
        self.restarts = 0
        self.given_up: str | None = None  # why
        self.lock = threading.Lock()

    def release(self) -> None:
        self.templates, self.captured = [], []

    def discard(self) -> None:
        if self.captured:
            self.restarts = 0 if sum(each.passes for each in self.captured) >= WELL_USED else self.restarts + 1
            self.captured = []
            if self.restarts == MOST_RESTARTS:
                self.given_up = "the calls kept changing in kind or size, or the parameters kept moving"

    def claim(self, size: Size, budget: Budget | None) -> "Claim | None":
        """The graphs of this size, for as long as the claim lives. None if all are in use, or none can be had."""
        with self.lock:
            pools = self.captured
            index = next((index for index, each in enumerate(pools) if each.claim() is None), len(pools))
            if self.given_up or index == MOST_POOLS:
                return None
            self.captured = []  # dropped if a capture fails
            try:
                if budget and budget.spare < 0 and index < len(pools) and pools[index].kept.layers:
                    del pools[index]  # this step may need the room of the activations that it keeps
                    index = len(pools)
                if index == len(pools) or size not in pools[index].sizes:
                    if not all(each.is_current() for each in self.templates):
                        return None
                    if index == len(pools) or pools[index].capacity < size.tokens:
                        del pools[index : index + 1]  # a pool that grew with each size would keep the smaller blocks
                        kept = budget.for_graphs(size.tokens) if budget else Pooled()
                        pools.insert(index, _Captured(self.templates, size.tokens, kept))
                    pools[index].capture(size)
            except RuntimeError as error:  # most often no memory for a pool, where plain launches may still fit
                self.given_up = f"their capture raised {type(error).__name__}"
                return None
            claim = Claim(captured := pools[index], captured.sizes[size], size)
            self.captured, captured.claim, captured.passes = pools, weakref.ref(claim), captured.passes + 1
            return claim

    def lend(self) -> "Claim | None":
        """The first pool if it is idle, for other graphs that leave nothing in it. Those belong in its `guests`."""
        with self.lock:
            if not self.captured or self.captured[0].claim() is not None:
                return None
            claim = Claim(self.captured[0], [], Size(0, 0))
            claim.captured.claim = weakref.ref(claim)
            return claim

    def is_busy(self) -> bool:
        return any(each.claim() is not None for each in self.captured)


class ForwardPass:
    """Runs one pass's layers: on the graphs while its calls are the ones that they hold, and else launch by launch."""

    def __init__(self, graphs: TrainingGraphs, unwatched: int = 0, budget: Budget | None = None) -> None:
        """`unwatched` is the number of layers, if each one's output will go to the next one and nowhere else."""
        self.graphs, self.expected, self.settings = graphs, graphs.templates, capture.matmul_settings()
        self.unwatched, self.budget = unwatched, budget
        self.seen: list[_Template] = []
        self.kinds: dict[int, tuple[int, Positions]] = {}  # by identity, so equal positions may stay apart
        self.ticket: Any = None
        self.span: _Span | None = None  # replayed, and still without a node
        self.tokens = self.size = self.replayed = 0
        self.too_large = False

    def run_layer(self, x: Tensor, call: LayerCall) -> tuple[Tensor, dict[str, Tensor]]:
        index, tokens = len(self.seen), x.shape[0] * x.shape[1]
        if index == 0 and not self.too_large:
            self.tokens, self.too_large = tokens, _keeps_the_gpu_busy(tokens, call)
            if self.too_large:
                self.graphs.discard()  # such a batch may need their memory
        if self.too_large:
            return run_layer(x, call)
        is_new = id(call.positions) not in self.kinds
        kind, _ = self.kinds.setdefault(id(call.positions), (len(self.kinds), call.positions))
        tracked = x.requires_grad if self.span is None else self.expected[index - 1].is_differentiated
        signature = (x.dtype, x.device, x.shape[2], tracked, kind, self.settings, call.signature)
        same = index < len(self.expected) and self.expected[index].signature == signature
        if not same or tokens != self.tokens:
            x, self.ticket = self.settled(x), None
        self.seen.append(self.expected[index] if same else _Template(x, call, kind, signature))
        if same and index == 0 and _are_worth_capturing(self.expected):
            self._claim(Size.holding(tokens, call.positions.copies))
        if self.ticket is None:
            return run_layer(x, call)
        if is_new:
            self.ticket.claim.captured.load_positions(kind, call.positions, x.shape[:2], self.ticket.claim.size)
        return self._replay(index, x, call)

    def settled(self, x: Tensor) -> Tensor:
        """The last layer's output as an ordinary tensor, for a layer that will not run here."""
        return x if self.span is None else self._close(x)[0]

    def _replay(self, index: int, x: Tensor, call: LayerCall) -> tuple[Tensor, dict[str, Tensor]]:
        layer = self.ticket.claim.layers[index]
        if self.span is not None and x is not self.span.output:
            raise RuntimeError(_WATCHED)
        if self.span is None:
            self.span = _Span([x, *call.inputs.values()], [], [], [])
            with torch.no_grad():
                for buffer, values in zip(layer.inputs.values(), self.span.inputs, strict=True):
                    fill(buffer, values)
        layer.replay_forward()
        self.replayed += 1
        self.span.indices.append(index)
        self.span.parameters.extend(call.parameters.values())
        self.span.trained.extend(map(call.parameters.__getitem__, layer.template.trained))
        self.span.gradient_bytes += layer.template.gradient_bytes
        # A node hands over all its gradients at once. Until then DDP cannot send them, and they lie beside `.grad`.
        if layer.feeds_the_next and index + 1 < self.unwatched and self.span.gradient_bytes < MOST_GRADIENT_BYTES:
            self.span.output = _front(layer.outputs[_MAIN], x.shape)
            return self.span.output, {}
        out, *outputs = self._close(None)
        return out, dict(zip(call.outputs, outputs, strict=True))

    def _close(self, x: Tensor | None) -> tuple[Tensor, ...]:
        span: Any = self.span
        self.span = None
        if x is not None and x is not span.output:
            raise RuntimeError(_WATCHED)
        return _record(self.ticket, span, *span.inputs, *span.trained)

    def end(self) -> None:
        """After the last layer, unless one raised. A pass that differed is the pattern for the next."""
        if self.span is not None:
            raise RuntimeError(_WATCHED)
        self.ticket = None
        with self.graphs.lock:
            if self.seen and self.seen != self.graphs.templates and (self.replayed or not self.graphs.is_busy()):
                self.graphs.discard()
                self.graphs.templates = self.seen

    def _claim(self, size: Size) -> None:
        claim = self.graphs.claim(size, self.budget)
        if claim is not None and claim.captured.templates is self.expected:
            # Only saved tensors lead to the claim, so that a node which lives on in a kept loss holds nothing.
            self.ticket, self.size = torch.empty(0), size.tokens
            self.ticket.claim = claim
            if self.budget:
                self.budget.pooled = claim.captured.kept


class _Template:
    """A layer's call, less all that belongs to one batch."""

    def __init__(self, x: Tensor, call: LayerCall, kind: int, signature: tuple[Any, ...]) -> None:
        self.kind, self.signature, inputs = kind, signature, {_MAIN: x} | call.inputs
        self.inputs = {name: each.new_empty(0, each.shape[-1]).detach() for name, each in inputs.items()}
        self.tracked = [name for name, each in inputs.items() if each.requires_grad]
        self.trained = [name for name, each in call.parameters.items() if each.requires_grad]
        self.gradient_bytes = sum(call.parameters[name].nbytes for name in self.trained)
        cos, sin = (each.new_empty(0, each.shape[2]) for each in (call.positions.cos, call.positions.sin))
        positions = Positions(cos, sin, x.new_empty(0, 2, dtype=torch.int32))
        self.call = replace(call, positions=positions, inputs={}, saving=None)
        self.fingerprints = list(map(fingerprint, call.parameters.values()))

    @property
    def is_differentiated(self) -> bool:
        return bool(self.tracked or self.trained)

    def is_like(self, other: "_Template") -> bool:
        """In its input's dtype, device and width."""
        return self.signature[:3] == other.signature[:3]

    def is_current(self) -> bool:
        return self.fingerprints == list(map(fingerprint, self.call.parameters.values()))


def _keeps_the_gpu_busy(tokens: int, call: LayerCall) -> bool:
    tensors = [x for x in call.parameters.values() if x.dtype != torch.float8_e4m3fn]  # which are copies
    weights = sum(x.numel() // len(x) * USUAL_EXPERTS if x.dim() == 3 else x.numel() for x in tensors)
    return tokens * weights > MOST_WORK * _launches(call)


def _are_worth_capturing(templates: list[_Template]) -> bool:
    return templates[-1].is_differentiated and all(each.gradient_bytes <= MOST_GRADIENT_BYTES for each in templates)


def _launches(call: LayerCall) -> float:
    """Roughly, in those of a plain layer."""
    blocks = [step.block for step in call.layer.steps]
    casts = FP8_CASTS * any(isinstance(group, FP8Group) for block in blocks for group in block.groups)
    if not (call.recompute and call.layer.adapters):
        return 1 + casts
    return casts + (RECOMPUTED_DELTA_ADAPTERS if isinstance(blocks[0], Delta) else RECOMPUTED_ADAPTERS)


class _Captured:
    """The graphs of every size up to `capacity`, and the buffers through which they are fed and read."""

    def __init__(self, templates: list[_Template], capacity: int, kept: Pooled) -> None:
        self.templates, self.capacity, self.kept, self.pool = templates, capacity, kept, capture.new_pool()
        self.claim: Callable[[], Any] = lambda: None  # alive while a pass's activations are in the pool
        self.sizes: dict[Size, list[_LayerGraphs]] = {}
        self.guests: dict[int, Any] = {}
        self.passes = 0
        self.copies: dict[Size, Copies] = {}
        self.inputs = [{name: self._rows_like(x) for name, x in each.inputs.items()} for each in templates]
        kinds = {each.kind: each.call.positions for each in templates}
        self.positions = {kind: [self._rows_like(x) for x in positions[:3]] for kind, positions in kinds.items()}
        # The ranges of the filling: no key, and a document of its own for each token.
        self.unseeing = torch.arange(capacity, dtype=torch.int32, device=self.inputs[0][_MAIN].device)[:, None]
        # What leaves a graph is copied at once, and so is a gradient that enters one. So all layers share these.
        self.shared: dict[Any, Tensor] = {}

    def capture(self, size: Size) -> None:
        if size.copies:
            like, lengths = self.inputs[0][_MAIN], (size.copies, size.copies, size.tokens + 1)
            self.copies[size] = Copies(*(like.new_zeros(length, dtype=torch.int64) for length in lengths))
        layers = [_LayerGraphs(self, index, size) for index in range(len(self.templates))]
        with torch.no_grad():
            for each in layers:
                each.replay_forward = capture.capture(each.forward, self.pool)
            # All activations are alive meanwhile, so no backward graph writes on them, and it can run twice.
            for each in reversed(layers):
                if each.template.is_differentiated:
                    each.replay_backward = capture.capture(each.backward, self.pool)
        for each in layers:
            each.saved = {}  # the graphs of other sizes may now take the same memory
        self.sizes[size] = layers

    def load_positions(self, kind: int, positions: Positions, shape: torch.Size, size: Size) -> None:
        (batch, length), (cos, sin, ranges, copies) = shape, positions
        if copies is not None and kind == 0:  # a token that is filling has none
            source, order, firsts = self.copies[size]
            firsts.fill_(len(copies.source))
            for buffer, values in zip((source.zero_(), order, firsts), copies, strict=True):
                buffer[: len(values)] = values
        if ranges is None:
            ends = torch.arange(1, length + 1, device=cos.device, dtype=torch.int32)
            ranges = torch.nn.functional.pad(ends[:, None], (1, 0))
        starts = torch.arange(0, batch * length, length, device=cos.device, dtype=torch.int32)[:, None, None]
        *angles, own = self.positions[kind]
        for buffer, values in zip(angles, (cos, sin), strict=True):
            fill(buffer[: size.tokens], values.expand(batch, -1, -1))
        torch.add(ranges, starts, out=_front(own, (batch, length, 2)))
        if batch * length < size.tokens:
            own[batch * length : size.tokens] = self.unseeing[batch * length : size.tokens]

    def _rows_like(self, x: Any) -> Tensor:
        return x.new_empty(self.capacity, x.shape[1])


class _LayerGraphs:
    """One layer at one size."""

    replay_forward: Callable[[], None]
    replay_backward: Callable[[], None]

    def __init__(self, captured: _Captured, index: int, size: Size) -> None:
        self.template = template = captured.templates[index]
        self.index, self.size, self.capacity, self.shared = index, size.tokens, captured.capacity, captured.shared
        self.inputs = {name: buffer[: self.size] for name, buffer in captured.inputs[index].items()}
        cos, sin, ranges = (buffer[None, : self.size] for buffer in captured.positions[template.kind])
        positions = Positions(cos, sin, ranges, captured.copies.get(size))
        side = {name: x for name, x in self.inputs.items() if name != _MAIN}
        recompute = template.call.recompute and index >= captured.kept.layers
        self.call = replace(template.call, positions=positions, inputs=side, recompute=recompute)
        self.output_gradients = {_MAIN: self._rows(_MAIN, self.inputs[_MAIN])}
        following = captured.inputs[index + 1 :][:1]
        self.feeds_the_next = [list(each) for each in following] == [[_MAIN]] and not (side or self.call.outputs)
        self.feeds_the_next = self.feeds_the_next and captured.templates[index + 1].is_like(template)
        self.outputs = {_MAIN: following[0][_MAIN][: self.size]} if self.feeds_the_next else self.output_gradients
        self.input_gradients = [self._rows(name, self.inputs[name]) for name in template.tracked]
        parameters = template.call.parameters
        self.gradients = [self._buffer(name, parameters[name], parameters[name].shape) for name in template.trained]
        self.saved: dict[str, Tensor] = {}

    def forward(self) -> None:
        run, finish = self.call.forward(self.inputs[_MAIN], 1, self.template.is_differentiated)
        finish(self.outputs[_MAIN], None)
        for name in self.call.outputs:
            self.outputs[name] = self._rows(name, run.outputs[name]).copy_(run.outputs[name])
        self.saved = run.saved

    def backward(self) -> None:
        tracked, trained = self.template.tracked, self.template.trained
        upstream, needs = self.output_gradients, {*tracked, *trained}
        x = self.inputs[_MAIN]
        dx, found = self.call.backward(x, 1, self.saved, upstream[_MAIN], upstream, _MAIN in tracked, needs)
        for name, buffer in zip(tracked, self.input_gradients, strict=True):
            buffer.copy_(dx if name == _MAIN else found[name])  # type: ignore[arg-type]
        if trained:
            torch._foreach_copy_(self.gradients, [found[name] for name in trained])

    def _rows(self, name: str, like: Tensor) -> Tensor:
        return self._buffer(name, like, (self.capacity, like.shape[1]))[: self.size]

    def _buffer(self, name: str, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        if (key := (name, like.dtype, shape)) not in self.shared:
            self.shared[key] = like.new_empty(shape).detach()
        return self.shared[key]


def fill(buffer: Tensor, values: Tensor | None) -> None:
    """The filling is zeros: it sees no key, and adds nothing to any gradient."""
    tokens = 0 if values is None else values.shape[:-1].numel()
    if values is not None:
        _front(buffer, values.shape).copy_(values)
    if tokens < buffer.shape[0]:
        buffer[tokens:].zero_()


def _front(buffer: Tensor, shape: Any) -> Tensor:
    """The first rows, as `[B,S,width]` or `[tokens,width]`. One view, as this runs four times for each layer."""
    return buffer.as_strided(shape, (shape[-2] * shape[-1], shape[-1], 1)[-len(shape) :])


@dataclass
class Claim:
    captured: _Captured
    layers: list[_LayerGraphs]
    size: Size


@dataclass
class _Span:
    """Layers in a row. Only the first may have side inputs, and only the last side outputs."""

    inputs: list[Tensor]
    indices: list[int]
    parameters: list[Tensor]
    trained: list[Tensor]
    gradient_bytes: int = 0
    output: Tensor | None = None  # on the next layer's buffer


class _Replayed(torch.autograd.Function):
    """The node of a span that has been replayed. Its tensors are the span's inputs, and its trained parameters."""

    @staticmethod
    def forward(ctx: Any, ticket: Any, span: _Span, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(ticket, *span.parameters)
        ctx.set_materialize_grads(False)
        ctx.indices, ctx.addresses = span.indices, list(map(Tensor.data_ptr, span.parameters))
        ctx.shapes = [x.shape for x in span.inputs]
        shape = ctx.shapes[0]
        return tuple(
            _front(buffer, shape if name == _MAIN else (shape[0] * shape[1], buffer.shape[1])).clone()
            for name, buffer in ticket.claim.layers[span.indices[-1]].outputs.items()
        )

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        first_order_only("the fused decoder layer")
        ticket, *parameters = ctx.saved_tensors
        if ctx.addresses != list(map(Tensor.data_ptr, parameters)):
            raise RuntimeError(
                "a parameter moved between the forward and the backward pass; patch with cuda_graphs=False"
            )
        layers, gradients = [ticket.claim.layers[index] for index in ctx.indices], list[Tensor]()
        for buffer, gradient in zip(layers[-1].output_gradients.values(), upstream, strict=True):
            fill(buffer, gradient)
        for layer in reversed(layers):  # each leaves its input's gradient where the one before it looks
            if layer.template.is_differentiated:
                layer.replay_backward()
                gradients[:0] = torch._foreach_mul(layer.gradients, 1) if layer.gradients else ()
        found = dict(zip(layers[0].template.tracked, layers[0].input_gradients, strict=True))
        pairs = zip(layers[0].inputs, ctx.shapes, strict=True)
        return None, None, *(_front(found[x], shape).clone() if x in found else None for x, shape in pairs), *gradients


_record = super(torch.autograd.Function, _Replayed).apply  # as `call._record`
