"""What the parts of a layer share while it runs. Activations are `[tokens, width]` matrices throughout."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from liger_patch.engine.prefixes import Copies


class Unsupported(Exception):
    """The kernels cannot take a layer with these tensors. They trust every size that a `check` has passed."""

    def __init__(self, why: str, remedy: str = "") -> None:
        super().__init__(why)
        self.why, self.remedy = why, remedy


class Positions(NamedTuple):
    """Where each token stands: its rotary angles `[1 or B,S,R]`, and its keys `[B,S,2]` unless it is plainly causal."""

    cos: Tensor
    sin: Tensor
    ranges: Tensor | None
    copies: Copies | None = None  # if rows share a prefix: the ranges are then among these


class State(Protocol):
    """What attention remembers of earlier tokens while it decodes. A recurrent block has its own kind in `cache`."""

    @property
    def slots(self) -> tuple[Tensor, ...]:
        """A buffer and each row's count, if the rotary kernel is to store k and v itself."""

    def update(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """From the new keys and values `[B,H,S,D]` to all that can be seen, and each row's count if they differ."""


class Run:
    """One pass of one layer. Tensors, gradients and saved activations all go by name.

    A side input, such as a per-layer embedding or another layer's keys, is in `tensors` like a parameter, and its
    gradient goes to `gradients`. A side output, such as keys or a router's logits, goes to `outputs` if it is `wanted`,
    and its gradient comes back in `output_gradients` if anything used it.
    """

    state: State | None = None
    wanted: Collection[str] = ()
    keeps_activations = False  # for a backward pass
    recomputed = False  # the saved activations are this pass's own, and may be overwritten
    needs: Collection[str] = ()  # the tensors whose gradients are asked for
    first_token = 0  # of its tile, among the layer's tokens

    def __init__(
        self, tensors: dict[Any, Any], positions: Positions, rows: int, dtype: torch.dtype, adapters: Sequence[str]
    ) -> None:
        """`dtype` is that of the products. `adapters` names the layer's LoRA matrices."""
        self.tensors, self.positions, self.rows, self.dtype, self.adapters = tensors, positions, rows, dtype, adapters
        self.saved: dict[str, Tensor] = {}
        self.gradients: dict[Any, Tensor | None] = {}
        self.outputs: dict[str, Tensor] = {}
        self.output_gradients: dict[str, Tensor] = {}
        self.widths: dict[int, list[int]] = {}  # of each group's outputs, which are asked for many times
        self._flat: Any = None
        self._offsets: dict[str, int] = {}

    def save(self, name: str, activation: Tensor) -> Tensor:
        """Keep it for the backward pass, unless that will recompute it."""
        if self.keeps_activations:
            self.saved[name] = activation
        return activation

    def cast(self, x: Tensor) -> Tensor:
        return x if x.dtype == self.dtype else x.to(self.dtype)

    def adapter(self, first: str, rows: int) -> Tensor:
        """`rows` rows of the LoRA matrices from `first` on, cast. All are cast at once, and so come out stacked."""
        if self._flat is None:
            self._flat = self.cast(torch._C._nn.flatten_dense_tensors([self.tensors[name] for name in self.adapters]))
            offset = self._flat.storage_offset()
            for name in self.adapters:
                self._offsets[name] = offset
                offset += self.tensors[name].numel()
        columns = self.tensors[first].shape[1]
        return self._flat.as_strided((rows, columns), (columns, 1), self._offsets[first])


def columns(matrix: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
    return (matrix,) if len(widths) == 1 else matrix.split_with_sizes(widths, 1)


def interleaved(matrix: Tensor, groups: int, widths: Sequence[int]) -> Sequence[Tensor]:
    """The parts of a matrix that has one piece of each in every group of columns, as `[tokens, groups, width]`."""
    return matrix.unflatten(1, (groups, -1)).split_with_sizes(widths, 2)


def copy_columns(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Between `interleaved` parts and plain columns, in either direction."""
    for target, source in zip(targets, sources, strict=True):
        shape = max(target.shape, source.shape, key=len)
        target.view(shape).copy_(source.view(shape))
