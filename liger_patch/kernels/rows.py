"""Tensors of any rank as strided rows, on the host and on the device."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from liger_patch.kernels.indices import MOST_PROGRAMS, tiles_over
from liger_patch.kernels.launcher import cdiv, launch
from liger_patch.kernels.tiles import row_tile


class Descriptor(TensorDescriptor):
    """For Hopper's copy engine."""

    def __post_init__(self) -> None:
        """Callers have checked all that Triton would check again here."""


def empty_rows_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An output in the memory order of `x`, so that a transposed input needs no copy, but with unbroken rows."""
    out = torch.empty_like(x, dtype=dtype)
    return out if out.stride()[-1] == 1 else x.new_empty(x.shape, dtype=dtype)


def matrices(out: Tensor, *others: Tensor) -> list[tuple]:
    """Tensors of one shape as `(pointer, row stride, column stride)`, with rows in the memory order of `out`."""
    tensors = [out, *others]
    if not out.is_contiguous():
        order = sorted(range(out.dim() - 1), key=out.stride, reverse=True)
        tensors = [t.permute(*order, -1) for t in tensors]
    width = out.shape[-1]
    return [(t, width, 1) if t.is_contiguous() else (m := t.reshape(-1, width), *m.stride()) for t in tensors]


def launch_elementwise(kernel: Any, rule: str, tensors: tuple[Tensor, ...], *args: Any) -> None:
    """Cover `tensors`, a fresh output first, with a kernel that finds its place by `element_tile`."""
    device, width = tensors[0].device, tensors[0].shape[-1]
    count, tile = tensors[0].numel() // width, row_tile(rule, width, device)
    programs = cdiv(count, tile.rows) * cdiv(width, tile.block)
    launch(kernel, programs, device, *matrices(*tensors), count, width, *args, **tile.options)


def along(dim: int, *tensors: Tensor) -> tuple[int, int, list[tuple]]:
    """Tensors of one shape as `[groups, rows, width]` with `dim` last: groups, rows, and each pointer with strides."""
    shape = tensors[0].shape
    outer, width, inner = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    views = [t.reshape(1, outer, width) if inner == 1 else t.reshape(outer, width, inner).mT for t in tensors]
    if outer > MOST_PROGRAMS and inner > 1:  # a group takes at least one program
        views = [view.transpose(0, 1) for view in views]
    return views[0].shape[0], views[0].shape[1], [(view, *view.stride()) for view in views]


@triton.jit
def at(matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Pointers to a tile. `rows` is int64."""
    return matrix[0] + rows[:, None] * matrix[1] + columns[None, :].to(tl.int64) * matrix[2]


@triton.jit
def element_tile(count: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's rows, columns and mask, where tiles cover a matrix in reading order."""
    across = tiles_over(width, BLOCK)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = (tl.program_id(0) % across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return rows, columns, (rows < count)[:, None] & (columns < width)[None, :]


@triton.jit
def group_tile(index: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """The group and the rows of tile `index`, in a tensor from `along`."""
    per_group = tiles_over(count, ROWS)
    return (index // per_group).to(tl.int64), (index % per_group).to(tl.int64) * ROWS + tl.arange(0, ROWS)


@triton.jit
def in_group(tensor: tl.tuple, group: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return tensor[0] + group * tensor[1] + rows[:, None] * tensor[2] + columns[None, :].to(tl.int64) * tensor[3]
