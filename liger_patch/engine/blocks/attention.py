"""Self-attention, with its norms of q and k and its rotation. Nothing is transposed or copied between the kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_patch import kernels, reference
from liger_patch.engine.cache import LayerShape
from liger_patch.engine.linear import Group, Pending
from liger_patch.engine.norm import NO_NORM, Norm
from liger_patch.engine.run import Run, Unsupported, columns, copy_columns, interleaved
from liger_patch.ops.internal import LARGEST_HEAD

KEYS_AND_VALUES = ("keys", "values")  # its side outputs, as a cache holds them but `[tokens, heads * size]`


class Attention(NamedTuple):
    name: str
    qkv: Group  # three linears, or one
    out: Group
    head_size: int
    scale: float
    softcap: float | None = None
    norms: tuple[Norm, ...] = ()  # of q and of k
    norms_span_heads: bool = False  # or else each head is normalised alone
    rotates: bool = True  # as many of a head's columns as there are angles
    gated: bool = False  # each head of q is followed by a gate, whose sigmoid scales that head's output

    @property
    def groups(self) -> tuple[Group, ...]:
        return self.qkv, self.out

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.qkv.names, *self.out.names, *(norm.weight for norm in self.norms))

    def widths(self, run: Run) -> list[int]:
        """Of q, k and v."""
        q = self.out.bases[0].shape(run)[1]
        kv = (sum(self.qkv.widths(run)) - q * (1 + self.gated)) // 2
        return [q, kv, kv]

    def remembers(self, run: Run, window: int | None) -> LayerShape:
        return LayerShape(self.widths(run)[1] // self.head_size, self.head_size, window)

    def check(self, run: Run, hidden: int) -> None:
        size, angles = self.head_size, run.positions.cos.shape[2]
        if size > LARGEST_HEAD or size % 2 or angles % 2 or not 0 < angles <= size:
            raise Unsupported(f"the kernels take no heads of {size} with {angles} rotary angles")
        given = self.qkv.check(run, hidden)
        q, kv, _ = widths = self.widths(run)
        expected = [q * (1 + self.gated), kv, kv]
        if (
            given not in (expected, [sum(expected)])
            or kv <= 0
            or q % kv
            or kv % size
            or self.out.check(run, q) != [hidden]
        ):
            raise Unsupported(f"the shapes of the weights of {self.name} do not fit together")
        for norm, width in zip(self.norms, widths, strict=False):
            norm.check(run, width if self.norms_span_heads else size)
        if len({(norm.settings, run.tensors[norm.weight].dtype) for norm in self.norms}) > 1:
            raise Unsupported("the norms of q and k differ")

    def forward(self, run: Run, x: Tensor) -> Callable[[], Tensor]:
        widths, qkv = self.widths(run), self.qkv.forward(run, x)
        if self.gated:
            projected, qkv, gate = qkv, qkv.new_empty(len(x), sum(widths)), qkv.new_empty(len(x), widths[0])
            copy_columns(*self._gate_apart(widths, qkv, run.save(f"{self.name}.gate", gate), projected))
            del projected
        run.save(f"{self.name}.qkv", qkv)
        # The gradient of a norm needs q and k as they were.
        qk = qkv.new_empty(len(qkv), widths[0] + widths[1]) if self.norms and run.keeps_activations else qkv
        if self.norms_span_heads:
            for norm, part, normed in zip(self.norms, *(_q_and_k(each, widths) for each in (qkv, qk)), strict=True):
                norm.forward(run, part, normed)
        slots = () if run.state is None else run.state.slots
        kernels.head_rope.forward(qk, qk if self.norms_span_heads else qkv, *self._rotation(run, widths), *slots)
        if run.wanted:
            run.outputs.update(zip(KEYS_AND_VALUES, (_q_and_k(qk, widths)[1], columns(qkv, widths)[2]), strict=True))
        q, k, v = self._heads(run, widths, run.save(f"{self.name}.qk", qk), qkv, self._copied(run, widths, qk, qkv))
        # A plain matrix, as offloading does not keep strides.
        heads = self._attend(run, q, k, v).as_strided((len(qkv), widths[0]), (widths[0], 1))
        run.save(f"{self.name}.heads", heads)
        return self.out.deferred(run, lambda: kernels.glu.forward(gate, heads, "sigmoid") if self.gated else heads)

    def backward(self, run: Run, dy: Tensor, needs_input: bool) -> tuple[Any, Pending]:
        qkv, qk, heads, lse = (run.saved.pop(f"{self.name}.{what}") for what in ("qkv", "qk", "heads", "lse"))
        (dheads, pending), gate = self.out.backward(run, dy), run.saved.pop(f"{self.name}.gate", None)
        if pending:
            pending(heads if gate is None else kernels.glu.forward(gate, heads, "sigmoid"))
        if gate is not None:
            dgate, dheads = kernels.glu.backward(dheads, gate, heads, "sigmoid")
        widths, dqkv = self.widths(run), torch.empty_like(qkv)
        copies, kv = run.positions.copies, self._copied(run, widths, qk, qkv)
        dkv: Any = None if kv is None else torch.empty_like(kv)
        (dq, dk, dv), (q, k, v) = self._heads(run, widths, dqkv, dqkv, dkv), self._heads(run, widths, qk, qkv, kv)
        dout, out = (self._split_heads(run, each, 0, widths[0]) for each in (dheads, heads))
        kernels.attention.backward_into(dq, dk, dv, dout, out, lse, q, k, v, *self._masking(run))
        if copies is not None:
            copies.sum_into(dqkv[:, widths[0] :], dkv)
        for place, name in enumerate(KEYS_AND_VALUES, 1):
            if name in run.output_gradients:
                columns(dqkv, widths)[place].add_(run.output_gradients[name])
        names = [] if self.norms_span_heads else [norm.weight for norm in self.norms]
        found = kernels.head_rope.backward(dqkv, qkv, *self._rotation(run, widths), any(x in run.needs for x in names))
        run.gradients.update(zip(names, found, strict=False))
        if self.norms_span_heads:
            for norm, part, dpart in zip(self.norms, *(_q_and_k(each, widths) for each in (qkv, dqkv)), strict=True):
                norm.backward(run, dpart, dpart, part)
        if gate is not None:
            plain, dqkv = dqkv, dqkv.new_empty(len(dy), widths[0] + sum(widths))
            copy_columns(*reversed(self._gate_apart(widths, plain, dgate, dqkv)))
        return self.qkv.backward(run, dqkv, needs_input)

    def reference(self, run: Run, x: Tensor) -> Tensor:
        def split(y: Tensor) -> Tensor:
            return y.reshape(run.rows, len(x) // run.rows, -1, self.head_size).transpose(1, 2)

        (cos, sin, ranges, copies), (width, kv, _) = run.positions, self.widths(run)
        parts = list(self.qkv.reference(run, x).split([width * (1 + self.gated), kv, kv], 1))
        if self.gated:
            parts[0], gate = (
                y.flatten(1) for y in interleaved(parts[0], width // self.head_size, [self.head_size] * 2)
            )
        for place, norm in enumerate(self.norms):
            parts[place] = norm.reference(run, parts[place].unflatten(1, (-1, len(run.tensors[norm.weight]))))
        q, k, v = map(split, parts)
        q, k = (each.to(v.dtype) for each in (reference.rope(q, k, cos, sin) if self.rotates else (q, k)))
        run.outputs.update(zip(KEYS_AND_VALUES, (y.transpose(1, 2).reshape(len(x), -1) for y in (k, v)), strict=True))
        k, v, _ = (k, v, None) if run.state is None else run.state.update(k, v)
        k, v = (k, v) if copies is None else (k[:, :, copies.source], v[:, :, copies.source])
        heads = reference.attention(q, k, v, self.scale, ranges is None, None, self.softcap, None, ranges)
        heads = heads.transpose(1, 2).reshape(len(x), -1)
        return self.out.reference(run, heads * gate.sigmoid() if self.gated else heads)

    def _gate_apart(self, widths: list[int], qkv: Tensor, gate: Tensor, projected: Tensor) -> tuple[Any, Any]:
        """q, the gate, and k with v: as the kernels take them, and as the linears give them."""
        (q, kv), (both, rest) = qkv.tensor_split(widths[:1], 1), projected.tensor_split([2 * widths[0]], 1)
        return (q, gate, kv), (*interleaved(both, widths[0] // self.head_size, [self.head_size] * 2), rest)

    def _attend(self, run: Run, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The queries are the last of the keys, unless they bring their ranges."""
        if run.state is not None:
            k, v, ends = run.state.update(k, v)
            if q.shape[2] == 1:
                starts, ends = (None, ends) if run.positions.ranges is None else run.positions.ranges[:, 0].unbind(1)
                return kernels.attention.attend_one(
                    q, k, v, None, None, starts, ends, None, None, self.scale, None, self.softcap
                )
        heads, lse = kernels.attention.forward(q, k, v, None, *self._masking(run))
        run.save(f"{self.name}.lse", lse)
        return heads

    def _masking(self, run: Run) -> tuple[Any, ...]:
        return run.positions.ranges, None, self.scale, run.positions.ranges is None, None, self.softcap

    def _rotation(self, run: Run, widths: list[int]) -> tuple[Tensor, Tensor, Any, Any, Any]:
        """The arguments that both passes of `kernels.head_rope` share."""
        (cos, sin, *_), size = run.positions, self.head_size
        heads = widths[0] // size, widths[1] // size, size, cos.shape[2] if self.rotates else 0
        if self.norms_span_heads or not self.norms:
            return cos, sin, None, NO_NORM, heads
        return cos, sin, [run.tensors[norm.weight] for norm in self.norms], self.norms[0].settings, heads

    def _copied(self, run: Run, widths: list[int], qk: Tensor, qkv: Tensor) -> Tensor | None:
        """k and v side by side, with each row's own copy of a shared prefix. None if no prefix is shared."""
        if (copies := run.positions.copies) is None:
            return None
        kv = qkv.new_empty(len(copies.source), 2 * widths[1])
        for out, x in zip(kv.chunk(2, 1), (_q_and_k(qk, widths)[1], columns(qkv, widths)[2]), strict=True):
            copies.spread_into(out, x)
        return kv

    def _heads(self, run: Run, widths: list[int], qk: Tensor, qkv: Tensor, kv: Tensor | None) -> list[Tensor]:
        """q and k from the first matrix and v from the second, unless k and v have been copied to the third."""
        q, width, _ = widths
        places = ((qk, q), (qkv, q + width)) if kv is None else ((kv, 0), (kv, width))
        return [self._split_heads(run, qk, 0, q), *(self._split_heads(run, x, start, width) for x, start in places)]

    def _split_heads(self, run: Run, matrix: Tensor, start: int, width: int) -> Tensor:
        """Those columns as a `[B,H,S,D]` view."""
        (tokens, row), size = matrix.shape, self.head_size
        shape, strides = (run.rows, width // size, tokens // run.rows, size), (tokens // run.rows * row, size, row, 1)
        return matrix.as_strided(shape, strides, matrix.storage_offset() + start)


def _q_and_k(matrix: Tensor, widths: list[int]) -> tuple[Tensor, Tensor]:
    return matrix.narrow(1, 0, widths[0]), matrix.narrow(1, widths[0], widths[1])
