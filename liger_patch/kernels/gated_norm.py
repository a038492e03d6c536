"""`rms_norm(x) * silu(gate)`, which ends a gated delta layer. Matrices are contiguous."""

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
    weight: tl.tensor, count: tl.tensor, width: tl.tensor, eps: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:
    """Given `dy`, `out` is the gradient of `x`. The two passes share all that they load and rebuild."""
    columns, dweight = tl.arange(0, BLOCK), tl.zeros([ROWS, BLOCK], tl.float32)
    gain = tl.load(weight + columns, columns < width, other=0).to(tl.float32)[None, :]
    for tile in tl.range(tl.program_id(0), tiles_over(count, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        places, inside = rows * width + columns[None, :], (rows < count) & (columns < width)[None, :]
        values = tl.load(x + places, inside, other=0).to(tl.float32)
        scale = tl.where(rows < count, tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + eps), 0)
        normed = values * scale
        activated, slope = activate(tl.load(gate + places, inside, other=0).to(tl.float32), "silu")
        if dy is None:
            tl.store(out + places, normed * gain * activated, inside)
        else:
            upstream = tl.load(dy + places, inside, other=0).to(tl.float32)
            tl.store(dgate + places, upstream * normed * gain * slope, inside)
            dweight += upstream * activated * normed
            dnormed = upstream * activated * gain
            tl.store(out + places, (dnormed - normed * (tl.sum(dnormed * normed, 1)[:, None] / width)) * scale, inside)
    if dy is not None:
        tl.store(partial_dweight + tl.program_id(0) * width + columns, tl.sum(dweight, 0), columns < width)


def forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, tile = torch.empty_like(x), row_tile("rms_norm", x.shape[1], x.device)
    launch(gated_norm, cdiv(len(x), tile.rows), x.device, out, None, None, None, x, gate, weight, *x.shape, eps,
           STAGES=1, **tile.options)
    return out


def backward(dy: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    dx, dgate, tile = torch.empty_like(x), torch.empty_like(gate), row_tile("gated_norm_backward", x.shape[1], x.device)
    programs, stages = walk(tile, cdiv(len(x), tile.rows), 2 * x.element_size() + gate.element_size(), x.device)
    partial = x.new_empty(programs, x.shape[1], dtype=torch.float32)
    launch(gated_norm, programs, x.device, dx, dgate, partial, dy, x, gate, weight, *x.shape, eps, STAGES=stages,
           **tile.options)
    return dx, dgate, sum_rows(partial, weight.dtype)
