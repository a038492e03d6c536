"""Blocks side by side, each between norms of its own, as Gemma 4 has its MLP and its experts."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_patch.engine.blocks.protocol import Block
from liger_patch.engine.linear import Group, Pending
from liger_patch.engine.norm import Norm
from liger_patch.engine.run import Run


class Branch(NamedTuple):
    """`post(block(pre(x)))`. Without a `pre`, the block has its own norms, and leaves nothing pending."""

    pre: Norm | None
    block: Block
    post: Norm


class Parallel(NamedTuple):
    """The sum of its branches."""

    branches: tuple[Branch, ...]

    @property
    def groups(self) -> tuple[Group, ...]:
        return tuple(group for each in self.branches for group in each.block.groups)

    @property
    def names(self) -> tuple[str, ...]:
        return (*(name for each in self.branches for name in each.block.names), *(x.weight for x in self._norms))

    @property
    def _norms(self) -> list[Norm]:
        return [norm for each in self.branches for norm in (each.pre, each.post) if norm]

    def check(self, run: Run, hidden: int) -> None:
        for norm in self._norms:
            norm.check(run, hidden)
        for each in self.branches:
            each.block.check(run, hidden)

    def forward(self, run: Run, x: Tensor) -> Callable[[], Tensor]:
        run.save("branches.input", x)
        outputs = [
            (post, run.save(f"{post.weight}.input", block.forward(run, pre.forward(run, x) if pre else x)()))
            for pre, block, post in self.branches
        ]
        return lambda: functools.reduce(Tensor.add_, [post.forward(run, y) for post, y in outputs])

    def backward(self, run: Run, dy: Tensor, needs_input: bool) -> tuple[Any, Pending]:
        x, dx = run.saved.pop("branches.input"), None
        for pre, block, post in reversed(self.branches):
            y = run.saved.pop(f"{post.weight}.input")
            own, pending = block.backward(run, post.backward(run, torch.empty_like(y), dy, y), True)
            if pre:
                own = normed_backward(run, pre, x, own, pending, dx)
            elif dx is not None:
                own += dx
            dx = own
        return dx, None

    def reference(self, run: Run, x: Tensor) -> Tensor:
        inputs = [(block, post, pre.reference(run, x) if pre else x) for pre, block, post in self.branches]
        return functools.reduce(Tensor.add, [post.reference(run, block.reference(run, y)) for block, post, y in inputs])


def normed_backward(run: Run, norm: Norm, x: Any, dy: Tensor, pending: Pending, addend: Any = None) -> Tensor:
    """The gradient of `x` plus `addend`, from that of `norm(x)`, which is made again for what is `pending`."""
    normed: Any = torch.empty_like(dy) if pending else None
    dx = norm.backward(run, torch.empty_like(x), dy, x, addend, normed)
    if pending:
        pending(normed)
    return dx
