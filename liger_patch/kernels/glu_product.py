"""The MLP's backward pass from its output to gate and up, in one kernel for Hopper.

The gated product's gradient stays in registers. Two programs share a processor, so that one multiplies while the
other waits for memory. cuBLAS has the faster product, and so wins where that is long.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch import hardware
from liger_patch.kernels.glu import activate
from liger_patch.kernels.indices import product_tile
from liger_patch.kernels.launcher import cdiv, launch
from liger_patch.kernels.math import prefetch
from liger_patch.kernels.rows import Descriptor

LONGEST_PRODUCT = 2304
LEAST_TILES = 1024  # fewer leave part of the GPU idle for a noticeable share of the time
TILE = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 32, "num_warps": 8, "num_stages": 6, "maxnreg": 128}


@triton.jit
def _finish(
    dgate_up: tl.tensor, product: tl.tensor, gate_up: tl.tensor, upstream: tl.tensor, rows: tl.tensor,
    start: tl.tensor, count: tl.tensor, width: tl.tensor, ACTIVATION: tl.constexpr,
) -> None:
    columns, inside = start + tl.arange(0, upstream.shape[1])[None, :], rows < count
    places = rows * 2 * width + columns
    gates, ups = tl.load(gate_up + places, inside), tl.load(gate_up + places + width, inside).to(tl.float32)
    upstream = upstream.to(gates.dtype).to(tl.float32)  # halves what goes through shared memory to change its layout
    activated, slope = activate(gates.to(tl.float32), ACTIVATION)
    tl.store(dgate_up + places, upstream * ups * slope, inside)
    tl.store(dgate_up + places + width, upstream * activated, inside)
    tl.store(product + rows * width + columns, activated * ups, inside)


@triton.jit(do_not_specialize=["count"])
def glu_product_backward(
    dgate_up: tl.tensor, product: tl.tensor, gate_up: tl.tensor, dy: tl.tensor, weight: tl.tensor,
    count: tl.tensor, width: tl.tensor, hidden: tl.tensor, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:
    row, column = product_tile(tl.program_id(0), tl.cdiv(count, ROWS), width // COLUMNS, ROWS, COLUMNS)
    rows = (row + tl.arange(0, ROWS))[:, None].to(tl.int64)
    line = tl.arange(0, COLUMNS // 32)[None, :]
    prefetch(gate_up + tl.minimum(rows, count - 1) * 2 * width + column + line % 2 * width + line // 2 * 64)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for depth in range(0, hidden, DEPTH):
        total = tl.dot(dy.load([row, depth]), weight.load([depth, column]), total)
    left, right = tl.split(tl.permute(tl.reshape(total, [ROWS, 2, COLUMNS // 2]), [0, 2, 1]))
    _finish(dgate_up, product, gate_up, left, rows, column, count, width, ACTIVATION)
    _finish(dgate_up, product, gate_up, right, rows, column + COLUMNS // 2, count, width, ACTIVATION)


def suits(dy: Tensor, weight: Tensor) -> bool:
    (hidden, width), gpu = weight.shape, hardware.of(dy.device)
    return (
        (gpu.vendor, gpu.arch) == ("nvidia", 90)
        and dy.dtype != torch.float32
        and hidden <= LONGEST_PRODUCT
        and hidden % 16 == width % 128 == 0
        and cdiv(dy.shape[0], 128) * (width // 128) >= LEAST_TILES
        and weight.is_contiguous()
        and (dy.data_ptr() | weight.data_ptr()) % 16 == 0
    )


def backward(dgate_up: Tensor, dy: Tensor, weight: Tensor, gate_up: Tensor, activation: str) -> Tensor:
    """Write `dgate_up`, which may be `gate_up` itself, and return the product. `weight` is the down projection's."""
    (count, hidden), width = dy.shape, weight.shape[1]
    product, rows, columns, depth = dy.new_empty(count, width), TILE["ROWS"], TILE["COLUMNS"], TILE["DEPTH"]
    launch(glu_product_backward, cdiv(count, rows) * (width // columns), dy.device, dgate_up, product, gate_up,
           Descriptor(dy, dy.shape, (hidden, 1), [rows, depth]),
           Descriptor(weight, weight.shape, (width, 1), [depth, columns]),
           count, width, hidden, activation, **TILE)
    return product
