"""Linears that read the same input, with their LoRA adapters, in both directions and without autograd. Not public.

Every product is written into a given tensor, which neither autocast nor a selective checkpoint's cache touches.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from liger_patch import kernels
from liger_patch.reference.layer import DOWN, GATE_UP, OUT, QKV, Settings

GROUPS = (QKV, OUT, GATE_UP, DOWN)


def product_into(total: Tensor, a: Tensor, b: Tensor, keep: bool = False, scale: float = 1) -> Tensor:
    """`total = scale * a @ b`, or `+=` with `keep`, without rounding the product to the dtype of its factors."""
    if a.dtype == total.dtype:
        return total.addmm_(a, b, beta=int(keep), alpha=scale)
    if a.is_cuda and total.dtype == torch.float32:
        return torch.addmm(total, a, b, out_dtype=total.dtype, beta=int(keep), alpha=scale, out=total)
    return total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=int(keep), alpha=scale)


def projections(
    parameters: Sequence[Any], settings: Settings, dtype: torch.dtype, seed: Tensor | None
) -> list["Projection"]:
    """A layer's four groups. All its adapters are cast at once, so that each group's A matrices come out stacked."""
    adapted = [[i for i in group if settings.adapters[i]] for group in GROUPS]
    matrices = [parameters[4 * i + place] for group in adapted for place in (2, 3) for i in group]
    flat: Any = torch._C._nn.flatten_dense_tensors(matrices).to(dtype) if matrices else None
    offset = flat.storage_offset() if matrices else 0

    def next_matrix(rows: int, columns: int) -> Tensor:
        nonlocal offset
        offset += rows * columns
        return flat.as_strided((rows, columns), (columns, 1), offset - rows * columns)

    made = []
    for group, members in zip(GROUPS, adapted, strict=True):
        made.append(projection := Projection(group, parameters, settings, dtype, seed))
        if members:
            shapes = [parameters[4 * i + 3].shape for i in members]
            projection.adapted, projection.ranks = members, [rank for _, rank in shapes]
            projection.a = next_matrix(sum(projection.ranks), parameters[4 * group[0]].shape[1])
            projection.b = [next_matrix(*shape) for shape in shapes]
    return made


class Projection:
    """The outputs lie side by side in one matrix, and so do the adapters' low-rank activations, `low`."""

    adapted: Sequence[int] = ()  # the linears that have an adapter
    ranks: list[int]
    a: Tensor
    b: list[Tensor]

    def __init__(
        self, linears: range, parameters: Sequence[Any], settings: Settings, dtype: torch.dtype, seed: Tensor | None
    ) -> None:
        self.linears, self.parameters, self.adapters, self.dtype = linears, parameters, settings.adapters, dtype
        self.weights: Any = parameters[4 * linears.start : 4 * linears.stop : 4]
        self.widths = [weight.shape[0] for weight in self.weights]
        drops = seed is not None and any(self.adapters[i] and self.adapters[i].dropout for i in linears)
        self.seed = seed if drops else None

    def low(self, x: Tensor) -> Tensor | None:
        if not self.adapted:
            return None
        low = x.new_empty(x.shape[0], self.a.shape[0])
        if self.seed is None:
            return product_into(low, x, self.a.t())
        for i, part, a in zip(self.adapted, _split(low, self.ranks), self.a.split(self.ranks), strict=True):
            product_into(part, self._dropped(i, torch.empty_like(x), x), a.t())
        return low

    def forward(self, x: Tensor, low: Tensor | None) -> Tensor:
        y = x.new_empty(x.shape[0], sum(self.widths))
        biases: Any = self.parameters[4 * self.linears.start + 1 : 4 * self.linears.stop : 4]
        if low is None and self._worth_joining(x) and len({bias is None for bias in biases}) == 1:
            bias = None if biases[0] is None else torch.cat(biases)
            return self._linear(y, x, self._joined(), bias, keep=False)
        parts = _split(y, self.widths)
        if low is not None:  # first, since the base product then adds to it while its own tiles are in registers
            for i, narrow, b in zip(self.adapted, _split(low, self.ranks), self.b, strict=True):
                product_into(parts[i - self.linears.start], narrow, b.t(), scale=self.adapters[i].scale)
        for i, part, weight, bias in zip(self.linears, parts, self.weights, biases, strict=True):
            self._linear(part, x, weight, bias, keep=i in self.adapted)
        return y

    def input_gradient(self, dy: Tensor, wanted: bool = True) -> tuple[Any, Tensor | None]:
        """The gradient of the input if that is `wanted`, and that of `low`."""
        parts, dlow = _split(dy, self.widths), None
        if self.adapted:
            dlow = dy.new_empty(dy.shape[0], self.a.shape[0])
            for i, narrow, b in zip(self.adapted, _split(dlow, self.ranks), self.b, strict=True):
                product_into(narrow, parts[i - self.linears.start], b, scale=self.adapters[i].scale)
        if not wanted:
            return None, dlow
        dx = dy.new_empty(dy.shape[0], self.weights[0].shape[1])
        terms = [(dlow, self.a)] if dlow is not None and self.seed is None else []
        terms += [(dy, self._joined())] if self._worth_joining(dy) else zip(parts, self.weights, strict=True)
        for index, (gradient, weight) in enumerate(terms):
            product_into(dx, gradient, self.cast(weight), keep=index > 0)
        if dlow is not None and self.seed is not None:
            for i, narrow, a in zip(self.adapted, _split(dlow, self.ranks), self.a.split(self.ranks), strict=True):
                self._dropped(i, dx, product_into(torch.empty_like(dx), narrow, a), add=True)
        return dx, dlow

    def reads_input(self, needs: Sequence[bool]) -> bool:
        """Whether `parameter_gradients` needs its `x`."""
        return any(needs[4 * self.linears.start : 4 * self.linears.stop : 2])

    def parameter_gradients(
        self, gradients: list[Any], needs: Sequence[bool], dy: Tensor, x: Any, low: Any, dlow: Any
    ) -> None:
        """Fill this group's places in `gradients`, where `needs` asks for them."""
        first, end = 4 * self.linears.start, 4 * self.linears.stop
        if not any(needs[first:end]):
            return
        parts = _split(dy, self.widths)
        self._stacked_gradients(gradients, needs, range(first, end, 4), dy, parts, x)
        for place, part in zip(range(first + 1, end, 4), parts, strict=True):
            if needs[place]:
                gradients[place] = part.sum(0, dtype=self.parameters[place].dtype)
        if not self.adapted:
            return
        narrows = _split(dlow, self.ranks)
        if self.seed is None:
            self._stacked_gradients(gradients, needs, [4 * i + 2 for i in self.adapted], dlow, narrows, x)
        for i, narrow, dnarrow in zip(self.adapted, _split(low, self.ranks), narrows, strict=True):
            if needs[4 * i + 2] and self.seed is not None:
                dropped = self._dropped(i, torch.empty_like(x), x)
                gradients[4 * i + 2] = product_into(self._blank(4 * i + 2), dnarrow.t(), dropped)
            if needs[4 * i + 3]:
                dpart, scale = parts[i - self.linears.start].t(), self.adapters[i].scale
                gradients[4 * i + 3] = product_into(self._blank(4 * i + 3), dpart, narrow, scale=scale)

    def _stacked_gradients(
        self, gradients: list[Any], needs: Sequence[bool], places: Sequence[int], dy: Tensor, parts: Any, x: Any
    ) -> None:
        """Matrices that multiply the same `x` get their gradients from one product, if all of them train alike."""
        matrices = [self.parameters[place] for place in places]
        if len(places) > 1 and all(needs[place] for place in places) and len({each.dtype for each in matrices}) == 1:
            stacked = product_into(matrices[0].new_empty(dy.shape[1], x.shape[1]), dy.t(), x)
            for place, rows in zip(places, stacked.split_with_sizes([m.shape[0] for m in matrices]), strict=True):
                gradients[place] = rows
            return
        for place, part in zip(places, parts, strict=True):
            if needs[place]:
                gradients[place] = product_into(self._blank(place), part.t(), x)

    def _blank(self, place: int) -> Tensor:
        return self.parameters[place].new_empty(self.parameters[place].shape)

    def _dropped(self, linear: int, out: Tensor, x: Tensor, add: bool = False) -> Tensor:
        assert self.seed is not None
        return kernels.dropout.apply(out, x, self.seed, linear, self.adapters[linear].dropout, add)

    def _linear(self, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, keep: bool) -> Tensor:
        if bias is not None and not keep:
            return torch.addmm(self.cast(bias), x, self.cast(weight).t(), out=y)
        product_into(y, x, self.cast(weight).t(), keep)
        return y if bias is None else y.add_(bias)

    def cast(self, parameter: Tensor) -> Tensor:
        return parameter if parameter.dtype == self.dtype else parameter.to(self.dtype)

    def _worth_joining(self, rows: Tensor) -> bool:
        """One product saves passes over the activations and costs a copy of the weights, unless those need a cast."""
        others = len(self.widths) - 1
        return others > 0 and (self.weights[0].dtype != self.dtype or others * rows.shape[0] >= 2 * sum(self.widths))

    def _joined(self) -> Tensor:
        if self.weights[0].dtype == self.dtype:
            return torch.cat(self.weights)
        joined = self.weights[0].new_empty(sum(self.widths), self.weights[0].shape[1], dtype=self.dtype)
        torch._foreach_copy_(joined.split_with_sizes(self.widths), self.weights)
        return joined


def _split(matrix: Tensor, widths: list[int]) -> Sequence[Tensor]:
    return (matrix,) if len(widths) == 1 else matrix.split_with_sizes(widths, 1)
