"""`activation(gate) * up`, for the gated MLPs."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.launcher import cdiv, compile_ahead, launch, nowhere, opaque, strided
from liger_patch.kernels.math import exp, sigmoid
from liger_patch.kernels.rows import at, element_tile, empty_rows_like, launch_elementwise
from liger_patch.kernels.tiles import row_tile


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """The activation and its slope. Each but the plain sigmoid is `x * share(x)`, with a share between 0 and 1."""
    if ACTIVATION == "identity":
        share, dshare = tl.full(x.shape, 1, tl.float32), tl.zeros(x.shape, tl.float32)
    elif ACTIVATION == "silu" or ACTIVATION == "sigmoid":
        share = sigmoid(x)
        dshare = share * (1 - share)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        share = sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
        dshare = share * (1 - share) * (1.5957691216057308 + 0.21406444881780073 * x * x)
    else:
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        dshare = 0.3989422804014327 * exp(-0.5 * x * x)
    if ACTIVATION != "sigmoid":
        share, dshare = x * share, share + x * dshare
    return share, dshare


@triton.jit(do_not_specialize=["count"])
def glu_forward(
    out: tl.tuple, gate: tl.tuple, up: tl.tuple, count: tl.tensor, width: tl.tensor,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    rows, columns, inside = element_tile(count, width, ROWS, BLOCK)
    gates = tl.load(at(gate, rows, columns), inside).to(tl.float32)
    ups = tl.load(at(up, rows, columns), inside).to(tl.float32)
    activated, _ = activate(gates, ACTIVATION)
    tl.store(at(out, rows, columns), activated * ups, inside)


@triton.jit(do_not_specialize=["count"])
def glu_backward(
    dgate: tl.tuple, dup: tl.tuple, dy: tl.tuple, gate: tl.tuple, up: tl.tuple, count: tl.tensor, width: tl.tensor,
    ACTIVATION: tl.constexpr, REBUILD: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    rows, columns, inside = element_tile(count, width, ROWS, BLOCK)
    gates = tl.load(at(gate, rows, columns), inside).to(tl.float32)
    ups = tl.load(at(up, rows, columns), inside).to(tl.float32)
    upstream = tl.load(at(dy, rows, columns), inside).to(tl.float32)
    activated, slope = activate(gates, ACTIVATION)
    tl.store(at(dgate, rows, columns), upstream * ups * slope, inside)
    tl.store(at(dup, rows, columns), upstream * activated, inside)
    if REBUILD:
        tl.store(at(dy, rows, columns), activated * ups, inside)


def _output(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return empty_rows_like(gate, gate.dtype if gate.dtype == up.dtype else torch.float32)


@opaque(_output)
def forward(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    out = _output(gate, up, activation)
    launch_elementwise(glu_forward, "glu", (out, gate, up), activation)
    return out


def _gradients(dy: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    return empty_rows_like(gate), empty_rows_like(gate, up.dtype)


@opaque(_gradients)
def backward(dy: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    gradients = _gradients(dy, gate, up, activation)
    launch_elementwise(glu_backward, "glu", (*gradients, dy, gate, up), activation, False)
    return gradients


def _halves(gate_up: Tensor) -> tuple[tuple, tuple]:
    width = gate_up.shape[1] // 2
    return (gate_up, 2 * width, 1), (gate_up.narrow(1, width, width), 2 * width, 1)


def _launch_joined(kernel: Any, narrow: Tensor, tensors: tuple[Any, ...], *args: Any) -> None:
    (count, width), device = narrow.shape, narrow.device
    tile = row_tile("glu", width, device)
    launch(kernel, cdiv(count, tile.rows) * cdiv(width, tile.block), device, *tensors, count, width, *args,
           **tile.options)


def forward_joined(gate_up: Tensor, activation: str) -> Tensor:
    """The product, from a contiguous matrix that has gate and up side by side."""
    out = gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)
    _launch_joined(glu_forward, out, (strided(out), *_halves(gate_up)), activation)
    return out


def compile_joined(width: int, dtype: torch.dtype, device: torch.device, activation: str) -> None:
    """Get `forward_joined` ready for a product of this width."""
    gate_up = nowhere(dtype, device).view(0, 2 * width)
    compile_ahead(glu_forward, device, (gate_up, width, 1), *_halves(gate_up), 0, width, activation,
                  **row_tile("glu", width, device).options)


def backward_joined(dgate_up: Tensor, dy: Tensor, gate_up: Tensor, activation: str, rebuild: bool) -> None:
    """Write `dgate_up`, which may be `gate_up` itself. With `rebuild`, the product takes the place of `dy`."""
    _launch_joined(glu_backward, dy, (*_halves(dgate_up), strided(dy), *_halves(gate_up)), activation, rebuild)
