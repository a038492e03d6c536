"""A group whose weights multiply in FP8, in both passes. Its adapters and biases stay as they are.

torch's FP8 product cannot add to its output, so the weights are always joined, and the adapters' share is added
afterwards. The output and the input's gradient have a scale for each token. A weight's gradient sums over the tokens,
and so has one scale for each factor.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_patch import hardware, kernels
from liger_patch.engine.linear import fp8_product
from liger_patch.engine.linear.dense import Dense
from liger_patch.engine.linear.group import Group
from liger_patch.engine.linear.lora import LoRA
from liger_patch.engine.run import Run, Unsupported, columns
from liger_patch.reference.fp8 import MULTIPLE, Factor, RoundedLinear


class Cast(NamedTuple):
    """An activation or a gradient. The kernel that makes it leaves out a form that nothing will read."""

    tokens: int
    plain: Any  # in the layer's dtype, for adapters and biases
    rows: Any  # in FP8, filled up with rows of zeros

    @classmethod
    def of(cls, x: "Tensor | Cast", needs_rows: bool = True) -> "Cast":
        return x if isinstance(x, Cast) else cls(x.shape[0], x, kernels.fp8.rows(x) if needs_rows else None)

    def front(self, product: Tensor) -> Tensor:
        return product if product.shape[0] == self.tokens else product[: self.tokens]


def require_fp8(device: torch.device) -> None:
    gpu = hardware.of(device)
    if gpu.vendor not in ("cpu", "meta") and (gpu.vendor != "nvidia" or hardware.lacks_fp8(device)):
        raise RuntimeError(f"fp8=True takes an NVIDIA GPU of sm_89 or later, and this one is {gpu}; patch without it")


@dataclass(frozen=True)
class FP8Group(Group):
    """Its bases are `Dense` or `FourBit`. On a cache it is a plain group, since decoding waits for memory."""

    @cached_property
    def kept(self) -> tuple[str, ...]:
        """The names of the lasting copy that frozen weights may have: its values, its scales and its samples."""
        return tuple(f"{self.names[0]}.fp8_{part}" for part in ("values", "scales", "samples"))

    def check(self, run: Run, width: int) -> list[int]:
        require_fp8(run.tensors[self.names[0]].device)
        widths = super().check(run, width)
        if any(each % MULTIPLE for each in (width, *widths)):
            raise Unsupported(f"{self.names[0]} has changed its shape", "patch again")
        return widths

    def forward(self, run: Run, x: Any) -> Tensor:
        if run.state is not None:
            return super().forward(run, x)
        x = Cast.of(x)
        y = x.front(fp8_product.product(x.rows, self._weight(run), run.dtype, fast=True))
        parts = columns(y, self.widths(run))
        for base, part in zip(self.bases, parts, strict=True):
            if base.bias:
                part.add_(run.tensors[base.bias])
        if self.adapters:
            self.adapters.forward(run, x.plain, parts, add=True)
        return y

    def deferred(self, run: Run, make_input: Callable[[], Any]) -> Callable[[], Tensor]:
        if self.adapters and run.state is None and self.adapters.key not in run.saved:
            self.adapters.hidden(run, Cast.of(x := make_input(), needs_rows=False).plain)
            return functools.partial(self.forward, run, x)
        return lambda: self.forward(run, make_input())

    def backward(self, run: Run, dy: Any, needs_input: bool = True) -> tuple[Any, Any]:
        trains, dx = self.trains_weights(run), None
        dy = Cast.of(dy, needs_input or trains)
        parts = () if dy.plain is None else columns(dy.plain, self.widths(run))
        dhidden: Any = self.adapters and self.adapters.hidden_gradient(run, parts)
        for base, part in zip(self.bases, parts, strict=False):
            if base.bias in run.needs:
                run.gradients[base.bias] = part.sum(0, dtype=run.tensors[base.bias].dtype)
        if needs_input:
            dx = dy.front(fp8_product.product(dy.rows, self._transposed_weight(run), run.dtype))
            if self.adapters:
                self.adapters.input_gradient(run, dhidden, dx, add=True)
        upstream = kernels.fp8.transposed(dy.rows) if trains else None

        def pending(x: Tensor | Cast) -> None:
            x = Cast.of(x, trains)
            if upstream:
                self._weight_gradients(run, upstream, kernels.fp8.transposed(x.rows))
            if self.adapters:
                self.adapters.parameter_gradients(run, dhidden, x.plain)

        return dx, pending if trains or (self.adapters and self.adapters.trains(run)) else None

    def trains_weights(self, run: Run) -> bool:
        return any(base.names[0] in run.needs for base in self.bases)

    def reads_plain_gradient(self, run: Run) -> bool:
        return bool(self.adapters) or any(base.bias in run.needs for base in self.bases)

    def reference(self, run: Run, x: Tensor) -> Tensor:
        if run.state is not None:
            return super().reference(run, x)
        weights = [run.tensors[x.weight] if type(x) is Dense else x.reference_matrix(run) for x in self.bases]
        parts, found = columns(RoundedLinear.apply(run.cast(x), torch.cat(weights)), self.widths(run)), []
        for linear, base, y in zip(self.linears, self.bases, parts, strict=True):
            y = y + run.cast(run.tensors[base.bias]) if base.bias else y
            found.append(linear.added_to(run, x, y) if isinstance(linear, LoRA) else y)
        return torch.cat(found, 1)

    def _weight(self, run: Run) -> Factor:
        """The joined weights, with a scale for each row."""
        if self.kept[0] in run.tensors:
            kept = [run.tensors[name] for name in self.kept]
            for name, values, scales, samples in zip(self.weights, *(self._split(run, x) for x in kept), strict=True):
                kernels.fp8.refresh(values, scales, samples, run.tensors[name])
            return kept[0], kept[1]
        rows = self._cast_weights(run)
        if run.keeps_activations:
            run.saved[self.kept[1]] = rows.scales.amax(0)
        return rows

    def _cast_weights(self, run: Run) -> Any:
        rows = kernels.fp8.Rows.empty(sum(self.widths(run)), self.bases[0].shape(run)[1], run.tensors[self.names[0]])
        for base, values, scales in zip(self.bases, *(self._split(run, each) for each in rows), strict=True):
            kernels.fp8.rows_into(values, scales, _matrix(run, base))
        return rows

    def _transposed_weight(self, run: Run) -> Factor:
        """It has one scale, which is repeated to go with those of the tokens."""
        widths = self.widths(run)
        out = kernels.fp8.Rows.empty(self.bases[0].shape(run)[1], sum(widths), run.tensors[self.names[0]])
        if self.kept[0] in run.tensors:
            values, scales = run.tensors[self.kept[0]], run.tensors[self.kept[1]]
            kernels.fp8.transpose_into(*out, values, scales, scales.amax(0))
            return out
        if (largest := run.saved.get(self.kept[1])) is None:  # a layer's last product runs after the saving
            largest = self._cast_weights(run).scales.amax(0)
        for base, part in zip(self.bases, columns(out.values, widths), strict=True):
            kernels.fp8.transpose_into(part, out.scales, _matrix(run, base), None, largest)
        return out

    def _weight_gradients(self, run: Run, upstream: Factor, x: Factor) -> None:
        dtypes = {run.tensors[name].dtype for name in self.weights}
        if len(dtypes) == 1 and all(name in run.needs for name in self.weights):
            stacked = fp8_product.product(upstream, x, dtypes.pop())
            run.gradients.update(zip(self.weights, self._split(run, stacked), strict=True))
            return
        for base, part in zip(self.bases, self._split(run, upstream[0]), strict=True):
            if (name := base.names[0]) in run.needs:
                run.gradients[name] = fp8_product.product((part, upstream[1]), x, run.tensors[name].dtype)

    def _split(self, run: Run, joined: Tensor) -> Sequence[Tensor]:
        return (joined,) if len(self.bases) == 1 else joined.split_with_sizes(self.widths(run))


def _matrix(run: Run, base: Any) -> Tensor:
    """A master weight in fp32 is cast from that."""
    return run.tensors[base.weight] if type(base) is Dense else base.matrix(run, run.dtype)
