"""Rows that start with the same tokens compute them once.

Only attention needs more than that. Each row gets its own copy of the shared keys and values, so that every query
still sees one range of keys, and the kernels and windows stay as they are. The copies last for one launch.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from liger_patch import kernels, registry


def find_owners(tokens: Any, positions: Any, real: Any) -> Any:
    """For each place in the `[B,S]` batch, the flat index of the place that computes it. No row has holes.

    `positions` may have several axes, in front.
    """
    (rows, length), firsts, counts = real.shape, real.argmax(1), real.sum(1)
    pairs = np.stack(np.broadcast_arrays(tokens, *(positions if positions.ndim == 3 else [positions])), 2)
    texts = [pairs[row, firsts[row] : firsts[row] + counts[row]] for row in range(rows)]
    # In sorted order, no earlier text shares more with a text than the one just before it does.
    order, found = sorted(range(rows), key=lambda row: texts[row].tobytes()), np.arange(real.size).reshape(rows, length)
    for before, row in itertools.pairwise(order):
        most = min(len(texts[before]), len(texts[row]))
        shared = np.append((texts[before][:most] != texts[row][:most]).any(1), True).argmax()
        found[row, firsts[row] : firsts[row] + shared] = found[before, firsts[before] : firsts[before] + shared]
    return found.ravel()


class Copies(NamedTuple):
    """Between the tokens that are computed, and all the tokens of all the rows."""

    source: Tensor  # for each copy, its token
    order: Tensor  # the copies, sorted by their token
    starts: Tensor  # where each token's copies start in `order`, and where the last one's end

    def spread_into(self, out: Tensor, x: Tensor) -> None:
        kernels.gather.rows_into(out, x, self.source, None)

    def sum_into(self, dx: Tensor, dout: Tensor) -> None:
        kernels.gather.rows_into(dx, dout, self.order, self.starts)

    def spread(self, x: Tensor) -> Tensor:
        """The matrix `x` with a row for each copy, under autograd."""
        return _Spread.apply(x, self)


class _Spread(torch.autograd.Function):
    """Autograd's own gradient would add with atomics, and round after each copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, copies: Copies) -> Tensor:
        ctx.copies, ctx.shape = copies, x.shape
        ctx.on_kernel = registry.all_on_triton(("attention",), x.device, x.dtype)
        return x.index_select(0, copies.source)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None]:
        if ctx.on_kernel and not torch.is_grad_enabled():
            ctx.copies.sum_into(dx := dout.new_empty(ctx.shape), dout)
            return dx, None
        wide = dout.to(torch.promote_types(dout.dtype, torch.float32))
        return wide.new_zeros(ctx.shape).index_add(0, ctx.copies.source, wide).to(dout.dtype), None
