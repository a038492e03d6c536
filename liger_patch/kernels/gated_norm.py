"""`rms_norm(x) * silu(gate)`, which ends a gated delta layer. Only the gate and its gradient may have gaps."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.column_sums import sum_rows
from liger_patch.kernels.glu import activate
from liger_patch.kernels.indices import tiles_over
from liger_patch.kernels.launcher import cdiv, launch
from liger_patch.kernels.tiles import row_tile, walk


@triton.jit(do_not_specialize=["count"])
def gated_norm(
    out: tl.tensor, dgate: tl.tensor, partial_dweight: tl.tensor, dy: tl.tensor, x: tl.tensor, gate: tl.tensor,
    stride: tl.tensor, weight: tl.tensor, count: tl.tensor, width: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, REBUILD: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:
    """Given `dy`, `out` is the gradient of `x`. The two passes share all that they load and rebuild."""
    columns, dweight = tl.arange(0, BLOCK), tl.zeros([ROWS, BLOCK], tl.float32)
    gain = tl.load(weight + columns, columns < width, other=0).to(tl.float32)[None, :]
    for tile in tl.range(tl.program_id(0), tiles_over(count, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        places, inside = rows * width + columns[None, :], (rows < count) & (columns < width)[None, :]
        gated = rows // HEADS * stride + rows % HEADS * width + columns[None, :]
        values = tl.load(x + places, inside, other=0).to(tl.float32)
        scale = tl.where(rows < count, tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + eps), 0)
        normed = values * scale
        activated, slope = activate(tl.load(gate + gated, inside, other=0).to(tl.float32), "silu")
        if dy is None:
            tl.store(out + places, normed * gain * activated, inside)
        else:
            upstream = tl.load(dy + places, inside, other=0).to(tl.float32)
            tl.store(dgate + gated, upstream * normed * gain * slope, inside)
            dweight += upstream * activated * normed
            dnormed = upstream * activated * gain
            tl.store(out + places, (dnormed - normed * (tl.sum(dnormed * normed, 1)[:, None] / width)) * scale, inside)
            if REBUILD:
                tl.store(dy + places, normed * gain * activated, inside)
    if dy is not None:
        tl.store(partial_dweight + tl.program_id(0) * width + columns, tl.sum(dweight, 0), columns < width)


def forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Each row of `x` and `gate` has one head or several, as long as `weight`."""
    out, width, heads = torch.empty_like(x), len(weight), x.shape[1] // len(weight)
    tile = row_tile("rms_norm", width, x.device)
    launch(gated_norm, cdiv(len(x) * heads, tile.rows), x.device, out, None, None, None, x, gate, gate.stride(0),
           weight, len(x) * heads, width, eps, heads, False, STAGES=1, **tile.options)
    return out


def backward_into(
    dgate: Tensor, dy: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, rebuild: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `x` and `weight`. With `rebuild`, the forward pass's result takes the place of `dy`."""
    dx, width, heads = torch.empty_like(x), len(weight), x.shape[1] // len(weight)
    tile, count = row_tile("gated_norm_backward", width, x.device), len(x) * heads
    programs, stages = walk(tile, cdiv(count, tile.rows), 2 * x.element_size() + gate.element_size(), x.device)
    partial = x.new_empty(programs, width, dtype=torch.float32)
    launch(gated_norm, programs, x.device, dx, dgate, partial, dy, x, gate, gate.stride(0), weight, count, width, eps,
           heads, rebuild, STAGES=stages, **tile.options)
    return dx, sum_rows(partial, weight.dtype)
