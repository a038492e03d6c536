"""A plain weight and bias, and what several of them can do in one product."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch.engine.run import Run, Unsupported
from liger_patch.ops.internal import autocast_dtype, product_into


class Dense(NamedTuple):
    weight: str
    bias: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return (self.weight,) if self.bias is None else (self.weight, self.bias)

    def shape(self, run: Run) -> tuple[int, ...]:
        return run.tensors[self.weight].shape

    def check(self, run: Run) -> None:
        shape = self.shape(run)
        if len(shape) != 2 or 0 in shape or (self.bias and run.tensors[self.bias].shape != shape[:1]):
            raise Unsupported(f"{self.weight} is no matrix, or its bias does not fit it")
        for name in self.names:
            if (x := run.tensors[name]).dtype != run.dtype and autocast_dtype(x) != run.dtype:
                raise Unsupported(f"{name} is {x.dtype} and its input {run.dtype}", "train under autocast")

    def matrix(self, run: Run, dtype: torch.dtype) -> Tensor:
        return run.tensors[self.weight].to(dtype)

    def forward(self, run: Run, x: Tensor, y: Tensor, add: bool) -> None:
        linear_into(run, y, x, run.tensors[self.weight], run.tensors.get(self.bias), add)

    def input_gradient(self, run: Run, dy: Tensor, dx: Tensor, add: bool) -> None:
        product_into(dx, dy, run.cast(run.tensors[self.weight]), add)

    def trains(self, run: Run) -> bool:
        return self.weight in run.needs or self.bias in run.needs

    def parameter_gradients(self, run: Run, dy: Tensor, x: Tensor) -> None:
        if self.weight not in run.gradients:
            matrix_gradient(run, self.weight, dy, x)
        if self.bias in run.needs:
            run.gradients[self.bias] = dy.sum(0, dtype=run.tensors[self.bias].dtype)

    def reference(self, run: Run, x: Tensor) -> Tensor:
        return F.linear(x, run.tensors[self.weight], run.tensors.get(self.bias))


def linear_into(run: Run, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, add: bool) -> None:
    if bias is not None and not add:
        torch.addmm(run.cast(bias), x, run.cast(weight).t(), out=y)
        return
    product_into(y, x, run.cast(weight).t(), add)
    if bias is not None:
        y.add_(bias)


def matrix_gradient(run: Run, name: str, dy: Tensor, x: Tensor, scale: float = 1) -> None:
    if name in run.needs:
        matrix = run.tensors[name]
        run.gradients[name] = product_into(matrix.new_empty(matrix.shape), dy.t(), x, scale=scale)


def stacked_gradients(run: Run, names: Sequence[str], dy: Tensor, x: Tensor) -> bool:
    """Matrices that multiply the same `x` get their gradients from one product. False unless they all train alike."""
    matrices = [run.tensors[name] for name in names if name in run.needs]
    if len(matrices) < max(len(names), 2) or any(each.dtype != matrices[0].dtype for each in matrices):
        return False
    stacked = product_into(matrices[0].new_empty(dy.shape[1], x.shape[1]), dy.t(), x)
    run.gradients.update(zip(names, stacked.split_with_sizes([each.shape[0] for each in matrices]), strict=True))
    return True


def joined(run: Run, names: Sequence[str], tokens: int) -> Tensor | None:
    """The weights as one matrix, if that pays. It saves passes over the activations, and costs a copy or a cast."""
    weights = [run.tensors[name] for name in names]
    if len(weights) < 2:
        return None
    widths = [each.shape[0] for each in weights]
    if all(each.dtype == run.dtype for each in weights):
        return torch.cat(weights) if (len(weights) - 1) * tokens >= 2 * sum(widths) else None
    whole = weights[0].new_empty(sum(widths), weights[0].shape[1], dtype=run.dtype)
    torch._foreach_copy_(whole.split_with_sizes(widths), weights)
    return whole
