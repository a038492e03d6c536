"""AdamW over any number of contiguous tensors in one launch.

Each program takes one block of one tensor. `owners` says which tensor, and that one's row of `table` says where it is.
All that changes between steps comes in tables, so one remembered binary serves every step.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch import hardware
from liger_patch.kernels.launcher import compile_ahead, launch, nowhere
from liger_patch.kernels.tiles import row_tile

# The columns of `table`: four addresses, the number of elements, the first program, and the key of the random bits.
PARAMETER, GRADIENT, FIRST, SECOND, COUNT, PROGRAM, KEY, COLUMNS = map(tl.constexpr, range(8))
FACTORS = tl.constexpr(8)  # the fields of `reference.adamw.Factors`


@triton.jit
def find_block(owners: tl.tensor, table: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's tensor, its row, the block's first element, and how many elements the block has."""
    owner = tl.load(owners + tl.program_id(0))
    row = table + owner * COLUMNS
    start = (tl.program_id(0) - tl.load(row + PROGRAM)) * BLOCK
    return owner, row, start, tl.minimum(tl.load(row + COUNT) - start, BLOCK).to(tl.int32)


@triton.jit
def pointer(address: tl.tensor, like: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    typed = address.to(like.dtype)
    if ALIGNED:
        typed = tl.multiple_of(typed, 16)
    return typed


@triton.jit
def scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def round_stochastically(x: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """`noise` has 16 bits. Added to a GPU's NaN, they would carry into the sign and leave a zero."""
    bits = tl.where(x == x, x.to(tl.uint32, bitcast=True) + noise, 0x7FC00000)
    return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def update_elements(
    addresses: tl.tuple, like: tl.tensor, like_gradient: tl.tensor, factors: tl.tensor, scale: tl.tensor,
    key: tl.tensor, index: tl.tensor, inside: tl.tensor, ALIGNED: tl.constexpr,
) -> None:
    parameter = pointer(addresses[0], like, ALIGNED) + index
    gradient = pointer(addresses[1], like_gradient, ALIGNED) + index
    first = pointer(addresses[2], like, ALIGNED) + index
    second = pointer(addresses[3], like, ALIGNED) + index
    p, g = tl.load(parameter, inside).to(tl.float32), tl.load(gradient, inside).to(tl.float32)
    m, v = tl.load(first, inside).to(tl.float32), tl.load(second, inside).to(tl.float32)
    beta1, gain1, beta2, gain2 = tl.load(factors), tl.load(factors + 1), tl.load(factors + 2), tl.load(factors + 3)
    correction2, eps = tl.load(factors + 4), tl.load(factors + 5)
    step_size, decay = tl.load(factors + 6), tl.load(factors + 7)
    if scale is not None:
        g *= tl.load(scale)
    m = beta1 * m + gain1 * g
    v = beta2 * v + gain2 * g * g
    p -= decay * p + step_size * m / (tl.sqrt(v) * correction2 + eps)
    if like.dtype.element_ty == tl.bfloat16:
        bits = scramble(key + index.to(tl.uint32))  # one hash serves all three roundings
        p, v = round_stochastically(p, bits >> 16), round_stochastically(v, bits & 0xFFFF)
        m = round_stochastically(m, (bits * 0x9E3779B1) >> 16)
    tl.store(parameter, p, inside)
    tl.store(first, m, inside)
    tl.store(second, v, inside)


@triton.jit
def adamw_update(
    owners: tl.tensor, table: tl.tensor, factors: tl.tensor, scale: tl.tensor, like: tl.tensor,
    like_gradient: tl.tensor, BLOCK: tl.constexpr, PIECE: tl.constexpr,
) -> None:
    owner, row, start, count = find_block(owners, table, BLOCK)
    offset = start * (like.dtype.element_ty.primitive_bitwidth // 8)
    p, m, v = tl.load(row + PARAMETER) + offset, tl.load(row + FIRST) + offset, tl.load(row + SECOND) + offset
    g = tl.load(row + GRADIENT) + start * (like_gradient.dtype.element_ty.primitive_bitwidth // 8)
    key = (tl.load(row + KEY) + start).to(tl.uint32)
    factors += owner * FACTORS
    if (count == BLOCK) & ((p | g | m | v) & 15 == 0):
        update_elements((p, g, m, v), like, like_gradient, factors, scale, key, tl.arange(0, BLOCK), None, True)
    else:  # in pieces, so that this rare case does not set the number of registers
        for done in range(0, count, PIECE):
            index = done + tl.arange(0, PIECE)
            update_elements((p, g, m, v), like, like_gradient, factors, scale, key, index, index < count, False)


@triton.jit
def adamw_squares(
    out: tl.tensor, owners: tl.tensor, table: tl.tensor, like: tl.tensor, BLOCK: tl.constexpr, PIECE: tl.constexpr,
) -> None:
    _, row, start, count = find_block(owners, table, BLOCK)
    address = tl.load(row + GRADIENT) + start * (like.dtype.element_ty.primitive_bitwidth // 8)
    # Each sum adds the same elements in the same order on both paths, so that the norm does not depend on addresses.
    sums, index = tl.zeros([PIECE], tl.float32), tl.arange(0, PIECE)
    if (count == BLOCK) & (address & 15 == 0):
        for piece in tl.static_range(BLOCK // PIECE):
            whole = tl.load(pointer(address, like, True) + piece * PIECE + index).to(tl.float32)
            sums = tl.fma(whole, whole, sums)
    else:
        for done in range(0, count, PIECE):
            part = tl.load(pointer(address, like, False) + done + index, done + index < count, 0).to(tl.float32)
            sums = tl.fma(part, part, sums)
    tl.store(out + tl.program_id(0), tl.sum(sums))


class Batch:
    """Parameters of one dtype on one device, and their moments. It keeps their addresses, and not the tensors."""

    def __init__(
        self, parameters: Sequence[Tensor], firsts: Sequence[Tensor], seconds: Sequence[Tensor], gradients: torch.dtype
    ) -> None:
        self.device = device = parameters[0].device
        self.like = nowhere(parameters[0].dtype, device), nowhere(gradients, device)
        tile = row_tile("adamw", 1, device)
        interpreted = hardware.of(device).vendor == "cpu"  # then time goes by the number of pieces
        piece = tile.rows // 2 if interpreted else 64 * tile.warps
        self.update_options = {"BLOCK": tile.rows, "PIECE": piece, "num_warps": tile.warps}
        # The norm reads a seventh of the bytes, so one warp takes a block.
        self.squares_options = {"BLOCK": tile.rows, "PIECE": piece if interpreted else 256, "num_warps": 1}
        self.rows = np.zeros((len(parameters), COLUMNS.value), np.int64)
        for column, tensors in ((PARAMETER, parameters), (FIRST, firsts), (SECOND, seconds)):
            self.rows[:, column.value] = [x.data_ptr() for x in tensors]
        self.rows[:, COUNT.value] = [x.numel() for x in parameters]
        blocks = -(-self.rows[:, COUNT.value] // tile.rows)
        self.rows[:, PROGRAM.value] = blocks.cumsum() - blocks
        self.owners = self._upload(np.arange(len(blocks), dtype=np.int32).repeat(blocks))

    def tables(self, gradients: Sequence[Tensor], factors: np.ndarray, keys: np.ndarray) -> tuple[Tensor, Tensor]:
        """One step's tables. The caller keeps the gradients alive until it has launched the update."""
        self.rows[:, GRADIENT.value] = list(map(Tensor.data_ptr, gradients))
        if not self.rows[:, GRADIENT.value].all():
            raise ValueError("AdamW: a gradient has had its memory freed")
        self.rows[:, KEY.value] = keys
        return self._upload(self.rows), self._upload(factors.astype(np.float32, order="C"))

    def sum_of_squares(self, tables: tuple[Tensor, Tensor]) -> Tensor:
        sums = torch.empty(len(self.owners), dtype=torch.float32, device=self.device)
        launch(adamw_squares, len(sums), self.device, sums, self.owners, tables[0], self.like[1],
               **self.squares_options)
        return sums.sum()

    def compile(self, tables: tuple[Tensor, Tensor], scale: Tensor | None) -> None:
        compile_ahead(adamw_update, self.device, self.owners, *tables, scale, *self.like, **self.update_options)

    def update(self, tables: tuple[Tensor, Tensor], scale: Tensor | None) -> None:
        launch(adamw_update, len(self.owners), self.device, self.owners, *tables, scale, *self.like,
               **self.update_options)

    def _upload(self, values: np.ndarray) -> Tensor:
        """Through pinned memory of its own, so that nothing waits and the host may run steps ahead."""
        x = torch.from_numpy(values)
        return x.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else x
