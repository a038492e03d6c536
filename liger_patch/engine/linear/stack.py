"""One linear for each expert, perhaps with LoRA. It is no `Linear`, as only the experts' block can feed it."""

from typing import Any, NamedTuple

import torch

from liger_patch.engine.run import Run, Unsupported
from liger_patch.ops.internal import KERNEL_DTYPES, autocast_dtype
from liger_patch.reference.mixture import Stack


class Stacked(NamedTuple):
    weight: str  # `[experts, out, in]`
    bias: str | None = None
    transposed: bool = False  # the weight is `[experts, in, out]`
    a: str | None = None  # `[experts * rank, in]`, as PEFT keeps it
    b: str | None = None  # `[out, rank * experts]`
    scale: float = 1.0

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in (self.weight, self.bias, self.a, self.b) if name)

    def check(self, run: Run) -> tuple[int, ...]:
        """Returns the number of experts, and the widths of the output and of the input."""
        weight = run.tensors[self.weight]
        if weight.dim() != 3 or 0 in weight.shape:
            raise Unsupported(f"{self.weight} is no stack of matrices")
        experts, width, inner = shape = (weight.mT if self.transposed else weight).shape
        rows = len(run.tensors[self.a]) // experts * experts if self.a else 0
        for name, wanted in ((self.bias, shape[:2]), (self.a, (rows, inner)), (self.b, (width, rows))):
            if name and (run.tensors[name].shape != wanted or run.tensors[name].dtype not in KERNEL_DTYPES):
                raise Unsupported(f"{name} does not fit {self.weight}")
        if weight.dtype != run.dtype and autocast_dtype(weight) != run.dtype:
            raise Unsupported(f"{self.weight} is {weight.dtype} and its input {run.dtype}", "train under autocast")
        return tuple(shape)

    def stack(self, run: Run) -> Stack:
        return self._views(run, run.tensors)

    def for_many_rows(self, run: Run) -> Stack:
        """With the adapter cast and each expert's part of it in one piece, since many programs will read it."""
        weight, bias, a, b, scale = self.stack(run)
        if a is not None:
            a, b = run.cast(a), b.new_empty(b.shape, dtype=run.dtype).copy_(b)
        return Stack(run.cast(weight), bias, a, b, scale)

    def gradients(self, run: Run) -> Stack:
        """Enter those that are needed in `run.gradients`, still to be written."""
        wanted = {name: torch.empty_like(run.tensors[name]) for name in self.names if name in run.needs}
        run.gradients.update(wanted)
        return self._views(run, wanted)

    def _views(self, run: Run, tensors: dict[Any, Any]) -> Stack:
        weight, bias, a, b = map(tensors.get, (self.weight, self.bias, self.a, self.b))
        experts = len(run.tensors[self.weight])
        return Stack(
            weight.mT if self.transposed and weight is not None else weight,
            bias,
            None if a is None else a.unflatten(0, (experts, -1)),
            None if b is None else b.unflatten(1, (-1, experts)).permute(2, 0, 1),
            self.scale,
        )
