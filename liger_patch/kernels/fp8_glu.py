"""The gated product and its gradients, written in FP8 by the kernel that computes them. A program holds whole rows.

These are the widest activations of a layer. Each is rounded to the layer's dtype first, so the results are those of
`glu.py` followed by `fp8.rows`. Matrices are contiguous, with gate and up side by side.
"""

import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.fp8 import Rows, row_options, scale_for, store_scaled
from liger_patch.kernels.glu import activate
from liger_patch.kernels.launcher import cdiv, launch, power_of_two

WIDEST = 16384  # of the product


@triton.jit
def _store_product(
    plain: tl.tensor, out: tl.tensor, scales: tl.tensor, product: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    count: tl.tensor, filled: tl.tensor, width: tl.tensor,
) -> None:
    places = rows[:, None] * width + columns
    if plain is not None:
        tl.store(plain + places, product, (rows < count)[:, None] & (columns < width))
    if out is not None:
        scale = scale_for(tl.max(tl.abs(product.to(tl.float32)), 1))
        tl.store(scales + rows, scale, rows < filled)
        store_scaled(out + places, product, scale, (rows < filled)[:, None] & (columns < width))


@triton.jit(do_not_specialize=["count"])
def fp8_glu_forward(
    plain: tl.tensor, out: tl.tensor, scales: tl.tensor, gate_up: tl.tensor, count: tl.tensor, filled: tl.tensor,
    width: tl.tensor, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    inside, places = (rows < count)[:, None] & (columns < width), rows[:, None] * 2 * width + columns
    gates, ups = tl.load(gate_up + places, inside, other=0), tl.load(gate_up + places + width, inside, other=0)
    activated, _ = activate(gates.to(tl.float32), ACTIVATION)
    product = (activated * ups.to(tl.float32)).to(gates.dtype)
    _store_product(plain, out, scales, product, rows, columns, count, filled, width)


@triton.jit(do_not_specialize=["count"])
def fp8_glu_backward(
    plain: tl.tensor, out: tl.tensor, scales: tl.tensor, plain_product: tl.tensor, out_product: tl.tensor,
    product_scales: tl.tensor, dy: tl.tensor, gate_up: tl.tensor, count: tl.tensor, filled: tl.tensor,
    width: tl.tensor, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    inside, places = (rows < count)[:, None] & (columns < width), rows[:, None] * 2 * width + columns
    gates, ups = tl.load(gate_up + places, inside, other=0), tl.load(gate_up + places + width, inside, other=0)
    upstream = tl.load(dy + rows[:, None] * width + columns, inside, other=0).to(tl.float32)
    activated, slope = activate(gates.to(tl.float32), ACTIVATION)
    dgate, dup = (upstream * ups.to(tl.float32) * slope).to(gates.dtype), (upstream * activated).to(gates.dtype)
    product = (activated * ups.to(tl.float32)).to(gates.dtype)
    _store_product(plain_product, out_product, product_scales, product, rows, columns, count, filled, width)
    if plain is not None:
        tl.store(plain + places, dgate, inside)
        tl.store(plain + places + width, dup, inside)
    scale = scale_for(tl.max(tl.maximum(tl.abs(dgate.to(tl.float32)), tl.abs(dup.to(tl.float32))), 1))
    tl.store(scales + rows, scale, rows < filled)
    store_scaled(out + places, dgate, scale, (rows < filled)[:, None] & (columns < width))
    store_scaled(out + places + width, dup, scale, (rows < filled)[:, None] & (columns < width))


def forward(plain: Tensor | None, gate_up: Tensor, activation: str) -> Rows:
    """The product, which also goes to `plain` as it is."""
    count, width = gate_up.shape[0], gate_up.shape[1] // 2
    out, options = Rows.empty(count, width, gate_up), row_options(power_of_two(width), 16, gate_up.device)
    filled = out.values.shape[0]
    launch(fp8_glu_forward, cdiv(filled, options["ROWS"]), gate_up.device, plain, *out, gate_up, count, filled, width,
           activation, **options)
    return out


def backward(
    plain: Tensor | None, plain_product: Tensor | None, product: Rows | None, dy: Tensor, gate_up: Tensor,
    activation: str,
) -> Rows:
    """The gradient of `gate_up`, and the product again. `plain` may be `gate_up` itself, and `plain_product` `dy`."""
    count, width = dy.shape
    out, options = Rows.empty(count, 2 * width, dy), row_options(power_of_two(width), 16, dy.device)
    filled = out.values.shape[0]
    launch(fp8_glu_backward, cdiv(filled, options["ROWS"]), dy.device, plain, *out, plain_product,
           *(product or (None, None)), dy, gate_up, count, filled, width, activation, **options)
    return out
