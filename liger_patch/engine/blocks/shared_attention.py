"""Attention over the keys and values of an earlier layer. It has queries alone, and no cache of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_patch import kernels, reference
from liger_patch.engine.blocks.attention import KEYS_AND_VALUES, attend, check_heads, copied, masking, split_heads
from liger_patch.engine.linear import Group, Pending
from liger_patch.engine.norm import Norm
from liger_patch.engine.run import Run, Unsupported


class SharedAttention(NamedTuple):
    """Its side inputs are that layer's side outputs. While it decodes, its state is `decoding.Borrowed` instead."""

    name: str
    q: Group
    out: Group
    head_size: int
    scale: float
    softcap: float | None
    norm: Norm  # of each head of q

    @property
    def groups(self) -> tuple[Group, ...]:
        return self.q, self.out

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.q.names, *self.out.names, self.norm.weight, *KEYS_AND_VALUES)

    def check(self, run: Run, hidden: int) -> None:
        check_heads(run, self.head_size)
        (width,) = self.q.check(run, hidden)
        if width % self.head_size or self.out.check(run, width) != [hidden]:
            raise Unsupported(f"the shapes of the weights of {self.name} do not fit together")
        self.norm.check(run, self.head_size)

    def forward(self, run: Run, x: Tensor) -> Callable[[], Tensor]:
        given = run.save(f"{self.name}.given", self.q.forward(run, x))
        q = run.save(f"{self.name}.q", torch.empty_like(given) if run.keeps_activations else given)
        kernels.head_rope.forward(q, given, *self._rotation(run))
        heads = attend(run, self, self._split(run, q), *self._seen(run))
        return self.out.deferred(run, lambda: heads)

    def backward(self, run: Run, dy: Tensor, needs_input: bool) -> tuple[Any, Pending]:
        given, q, heads, lse = (run.saved.pop(f"{self.name}.{what}") for what in ("given", "q", "heads", "lse"))
        dheads, pending = self.out.backward(run, dy)
        if pending:
            pending(heads)
        (k, v, _), dq, copies = self._seen(run), torch.empty_like(q), run.positions.copies
        dkv = q.new_empty(k.shape[0] * k.shape[2], 2 * k.shape[1] * self.head_size)
        dqs, dk, dv, dout, out = (self._split(run, each) for each in (dq, *dkv.chunk(2, 1), dheads, heads))
        kernels.attention.backward_into(dqs, dk, dv, dout, out, lse, self._split(run, q), k, v, *masking(run, self))
        if copies is not None:
            of_copies, dkv = dkv, dkv.new_empty(len(q), dkv.shape[1])
            copies.sum_into(dkv, of_copies)
        run.gradients.update(zip(KEYS_AND_VALUES, dkv.chunk(2, 1), strict=True))
        found = kernels.head_rope.backward(dq, given, *self._rotation(run), self.norm.weight in run.needs)
        run.gradients[self.norm.weight] = found[0]
        return self.q.backward(run, dq, needs_input)

    def reference(self, run: Run, x: Tensor) -> Tensor:
        def split(y: Tensor) -> Tensor:
            return y.reshape(run.rows, len(y) // run.rows, -1, self.head_size).transpose(1, 2)

        (cos, sin, ranges, copies), given = run.positions, split(self.q.reference(run, x))
        q = self.norm.reference(run, given)
        q = reference.rope(q, q, cos, sin)[0].to(given.dtype)
        borrowed: Any = run.state
        k, v = borrowed[:2] if borrowed else (split(run.tensors[name]) for name in KEYS_AND_VALUES)
        k, v = (each.to(q.dtype) if copies is None else each.to(q.dtype)[:, :, copies.source] for each in (k, v))
        heads = reference.attention(q, k, v, self.scale, ranges is None, None, self.softcap, None, ranges)
        return self.out.reference(run, heads.transpose(1, 2).reshape(len(x), -1))

    def _seen(self, run: Run) -> tuple[Tensor, Tensor, Tensor | None]:
        """As `State.update` returns them, with each row's own copy of a shared prefix."""
        borrowed: Any = run.state
        if borrowed is not None:
            return run.cast(borrowed.keys), run.cast(borrowed.values), borrowed.counts
        k, v = (run.cast(run.tensors[name]) for name in KEYS_AND_VALUES)
        if (copies := run.positions.copies) is not None:
            k, v = copied(copies, k, v).chunk(2, 1)
        return self._split(run, k), self._split(run, v), None

    def _split(self, run: Run, matrix: Tensor) -> Tensor:
        return split_heads(run, matrix, self.head_size, 0, matrix.shape[1])

    def _rotation(self, run: Run) -> tuple[Tensor, Tensor, Any, Any, Any]:
        """The arguments that both passes of `kernels.head_rope` share. There are no heads of k for its weight."""
        (cos, sin, *_), size = run.positions, self.head_size
        heads = self.q.widths(run)[0] // size, 0, size, cos.shape[2]
        return cos, sin, [run.tensors[self.norm.weight]] * 2, self.norm.settings, heads
