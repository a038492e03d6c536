"""Self-attention, with the norms of its heads and their rotation. Nothing is transposed between the kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_patch import kernels, reference, registry
from liger_patch.engine.cache import LayerShape
from liger_patch.engine.linear import Group, Pending
from liger_patch.engine.norm import NO_NORM, Norm
from liger_patch.engine.prefixes import Copies
from liger_patch.engine.run import Run, Unsupported, columns, copy_columns, interleaved
from liger_patch.ops.internal import KERNEL_DTYPES, largest_head, sinks_gradient

KEYS_AND_VALUES = ("keys", "values")  # its side outputs, as a cache holds them but `[tokens, heads * size]`


class Attention(NamedTuple):
    name: str
    qkv: Group  # three linears, or one; two if the keys serve as values
    out: Group
    head_size: int
    scale: float
    softcap: float | None = None
    norms: tuple[Norm, ...] = ()  # of q and of k
    norms_span_heads: bool = False  # or else each head is normalised alone
    rotates: bool = True  # as many of a head's columns as there are angles
    gated: bool = False  # each head of q is followed by a gate, whose sigmoid scales that head's output
    norms_values: bool = False  # each head of v too, as those of q and k but without a weight
    keys_as_values: bool = False  # v is k before its norm and its rotation
    sinks: str | None = None  # a logit for each head, which joins its softmax and carries no value

    @property
    def groups(self) -> tuple[Group, ...]:
        return self.qkv, self.out

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.qkv.names, *self.out.names, *(norm.weight for norm in self.norms), *filter(None, [self.sinks]))

    def widths(self, run: Run) -> list[int]:
        """Of q, k and v."""
        q = self.out.bases[0].shape(run)[1]
        kv = (sum(self.qkv.widths(run)) - q * (1 + self.gated)) // (1 if self.keys_as_values else 2)
        return [q, kv, kv]

    def remembers(self, run: Run, window: int | None) -> LayerShape:
        return LayerShape(self.widths(run)[1] // self.head_size, self.head_size, window)

    def check(self, run: Run, hidden: int) -> None:
        check_heads(run, size := self.head_size)
        given = self.qkv.check(run, hidden)
        q, kv, _ = widths = self.widths(run)
        expected = [q * (1 + self.gated), kv, kv][: 2 if self.keys_as_values else 3]
        if (
            given not in (expected, [sum(expected)])
            or kv <= 0
            or q % kv
            or kv % size
            or self.out.check(run, q) != [hidden]
        ):
            raise Unsupported(f"the shapes of the weights of {self.name} do not fit together")
        if self.sinks and ((x := run.tensors[self.sinks]).shape != (q // size,) or x.dtype not in KERNEL_DTYPES):
            raise Unsupported(f"{self.sinks} is not one number a head")
        for norm, width in zip(self.norms, widths, strict=False):
            norm.check(run, width if self.norms_span_heads else size)
        if len({(norm.settings, run.tensors[norm.weight].dtype) for norm in self.norms}) > 1:
            raise Unsupported("the norms of q and k differ")

    def forward(self, run: Run, x: Tensor) -> Callable[[], Tensor]:
        widths, qkv = self.widths(run), self.qkv.forward(run, x)
        if self.keys_as_values:
            qkv = torch.cat([qkv, qkv[:, -widths[1] :]], 1)
        if self.gated:
            projected, qkv, gate = qkv, qkv.new_empty(len(x), sum(widths)), qkv.new_empty(len(x), widths[0])
            copy_columns(*self._gate_apart(widths, qkv, run.save(f"{self.name}.gate", gate), projected))
            del projected
        run.save(f"{self.name}.qkv", qkv)
        # The gradient of a norm needs its input as it was. So `qk` is apart, and has v too if that is normalised.
        apart = self.norms and run.keeps_activations
        qk = qkv.new_empty(len(qkv), sum(widths[: 2 + self.norms_values])) if apart else qkv
        if self.norms_span_heads:
            for norm, part, normed in zip(self.norms, *(_q_and_k(each, widths) for each in (qkv, qk)), strict=True):
                norm.forward(run, part, normed)
        slots = () if run.state is None else run.state.slots
        kernels.head_rope.forward(qk, qk if self.norms_span_heads else qkv, *self._rotation(run, widths), *slots)
        if run.wanted:
            run.outputs.update(zip(KEYS_AND_VALUES, self._keys_and_values(widths, qk, qkv), strict=True))
        q, k, v = self._heads(run, widths, run.save(f"{self.name}.qk", qk), qkv, self._copied(run, widths, qk, qkv))
        seen = (k, v, None) if run.state is None else run.state.update(k, v)
        heads = attend(run, self, q, *seen, run.tensors.get(self.sinks))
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
        dout, out = (split_heads(run, each, self.head_size, 0, widths[0]) for each in (dheads, heads))
        if not _backward_on_cudnn(run, self, (dq, dk, dv), (dout, out, lse, q, k, v)):
            statistics = kernels.attention.backward_into(dq, dk, dv, dout, out, lse, q, k, v, *masking(run, self))
            if self.sinks in run.needs:
                run.gradients[self.sinks] = sinks_gradient(run.tensors[self.sinks], statistics)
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
        if self.keys_as_values:
            dqkv, dvalues = dqkv.tensor_split([-widths[1]], 1)
            dqkv[:, -widths[1] :].add_(dvalues)
        return self.qkv.backward(run, dqkv, needs_input)

    def reference(self, run: Run, x: Tensor) -> Tensor:
        def split(y: Tensor) -> Tensor:
            return y.reshape(run.rows, len(x) // run.rows, -1, self.head_size).transpose(1, 2)

        (cos, sin, ranges, copies), (width, kv, _) = run.positions, self.widths(run)
        qkv = self.qkv.reference(run, x)
        parts = [*qkv[:, : width * (1 + self.gated) + kv].tensor_split([-kv], 1), qkv[:, -kv:]]
        if self.gated:
            parts[0], gate = (
                y.flatten(1) for y in interleaved(parts[0], width // self.head_size, [self.head_size] * 2)
            )
        for place, norm in enumerate(self.norms):
            parts[place] = norm.reference(run, parts[place].unflatten(1, (-1, len(run.tensors[norm.weight]))))
        q, k, v = map(split, parts)
        v = reference.rms_norm(v, None, self.norms[0].eps) if self.norms_values else v
        q, k = (each.to(v.dtype) for each in (reference.rope(q, k, cos, sin) if self.rotates else (q, k)))
        run.outputs.update(zip(KEYS_AND_VALUES, (y.transpose(1, 2).reshape(len(x), -1) for y in (k, v)), strict=True))
        k, v, _ = (k, v, None) if run.state is None else run.state.update(k, v)
        k, v = (k, v) if copies is None else (k[:, :, copies.source], v[:, :, copies.source])
        sinks = run.tensors.get(self.sinks)
        heads = reference.attention(q, k, v, self.scale, ranges is None, None, self.softcap, sinks, ranges)
        heads = heads.transpose(1, 2).reshape(len(x), -1)
        return self.out.reference(run, heads * gate.sigmoid() if self.gated else heads)

    def _gate_apart(self, widths: list[int], qkv: Tensor, gate: Tensor, projected: Tensor) -> tuple[Any, Any]:
        """q, the gate, and k with v: as the kernels take them, and as the linears give them."""
        (q, kv), (both, rest) = qkv.tensor_split(widths[:1], 1), projected.tensor_split([2 * widths[0]], 1)
        return (q, gate, kv), (*interleaved(both, widths[0] // self.head_size, [self.head_size] * 2), rest)

    def _rotation(self, run: Run, widths: list[int]) -> tuple[Tensor, Tensor, Any, Any, Any]:
        """The arguments that both passes of `kernels.head_rope` share."""
        (cos, sin, *_), size = run.positions, self.head_size
        heads = widths[0] // size, widths[1] // size, size, cos.shape[2] if self.rotates else 0
        if self.norms_span_heads or not self.norms:
            return cos, sin, None, NO_NORM, heads
        weights = [run.tensors[norm.weight] for norm in self.norms] + [None] * self.norms_values
        return cos, sin, weights, self.norms[0].settings, heads

    def _keys_and_values(self, widths: list[int], qk: Tensor, qkv: Tensor) -> tuple[Tensor, Tensor]:
        return _q_and_k(qk, widths)[1], columns(qk if self.norms_values else qkv, widths)[2]

    def _copied(self, run: Run, widths: list[int], qk: Tensor, qkv: Tensor) -> Tensor | None:
        """None if no prefix is shared."""
        copies = run.positions.copies
        return None if copies is None else copied(copies, *self._keys_and_values(widths, qk, qkv))

    def _heads(self, run: Run, widths: list[int], qk: Tensor, qkv: Tensor, kv: Tensor | None) -> list[Tensor]:
        """The finished heads in the first two matrices, unless k and v have been copied to the third."""
        (q, width, _), size = widths, self.head_size
        places = ((qk, q), (qk if self.norms_values else qkv, q + width)) if kv is None else ((kv, 0), (kv, width))
        return [split_heads(run, qk, size, 0, q), *(split_heads(run, x, size, start, width) for x, start in places)]


def check_heads(run: Run, size: int) -> None:
    angles = run.positions.cos.shape[2]
    if size > largest_head(run.dtype) and not registry.wants_references():
        raise Unsupported(f"the kernels take no heads of {size} in {run.dtype}")
    if size % 2 or angles % 2 or not 0 < angles <= size:
        raise Unsupported(f"the kernels take no heads of {size} with {angles} rotary angles")


def attend(run: Run, block: Any, q: Tensor, k: Tensor, v: Tensor, ends: Tensor | None, sinks: Any = None) -> Tensor:
    """The heads of an attention `block`, side by side. Queries without ranges are the last of the keys."""
    if run.recomputed and f"{block.name}.lse" in run.saved:  # kept from the forward pass
        return run.saved[f"{block.name}.heads"]
    (batch, count, length, size), ranges = q.shape, run.positions.ranges
    if run.state is not None and length == 1:
        starts, ends = (None, ends) if ranges is None else ranges[:, 0].unbind(1)
        settings = block.scale, None, block.softcap
        heads = kernels.attention.attend_one(q, k, v, None, sinks, starts, ends, None, None, *settings)
    else:
        if _is_for_cudnn(run, block, sinks, q, k, v):
            heads, lse = kernels.attention.cudnn.forward(q, k, v, block.scale)
        else:
            heads, lse = kernels.attention.forward(q, k, v, sinks, *masking(run, block))
        run.save(f"{block.name}.lse", lse)
    # A plain matrix, as offloading does not keep strides.
    return run.save(f"{block.name}.heads", heads.as_strided((batch * length, count * size), (count * size, 1)))


def _is_for_cudnn(run: Run, block: Any, sinks: Any, q: Tensor, k: Tensor, v: Tensor) -> bool:
    is_plain = run.positions.ranges is None and run.state is None and block.softcap is None and sinks is None
    return is_plain and kernels.attention.cudnn.suits(q, k, v)


def _backward_on_cudnn(run: Run, block: Attention, gradients: tuple[Tensor, ...], saved: Any) -> bool:
    """Whether it has written the `gradients`. It needs room for them twice over, where our kernels need none."""
    if not _is_for_cudnn(run, block, block.sinks, *saved[3:]):
        return False
    try:
        found = kernels.attention.cudnn.backward(*saved, scale=block.scale)
    except torch.OutOfMemoryError:
        return False
    for gradient, values in zip(gradients, found, strict=True):
        gradient.copy_(values)
    return True


def masking(run: Run, block: Any) -> tuple[Any, ...]:
    return run.positions.ranges, None, block.scale, run.positions.ranges is None, None, block.softcap


def copied(copies: Copies, k: Tensor, v: Tensor) -> Tensor:
    """k and v side by side, with each row's own copy of a shared prefix."""
    kv = k.new_empty(len(copies.source), 2 * k.shape[1])
    for out, x in zip(kv.chunk(2, 1), (k, v), strict=True):
        copies.spread_into(out, x)
    return kv


def split_heads(run: Run, matrix: Tensor, size: int, start: int, width: int) -> Tensor:
    """Those columns as a `[B,H,S,D]` view."""
    length, (row, column) = matrix.shape[0] // run.rows, matrix.stride()
    shape, strides = (run.rows, width // size, length, size), (length * row, size * column, row, column)
    return matrix.as_strided(shape, strides, matrix.storage_offset() + start * column)


def _q_and_k(matrix: Tensor, widths: list[int]) -> tuple[Tensor, Tensor]:
    return matrix.narrow(1, 0, widths[0]), matrix.narrow(1, widths[0], widths[1])
