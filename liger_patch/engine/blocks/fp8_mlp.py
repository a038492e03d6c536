"""The middle of a gated MLP in FP8, where the kernels of the gated product make the casts too."""

from typing import Any

import torch
from torch import Tensor

from liger_patch import kernels
from liger_patch.engine.linear import FP8Group, Group, Pending
from liger_patch.engine.linear.fp8 import Cast
from liger_patch.engine.run import Run


def suits(run: Run, first: Group, down: Group) -> bool:
    in_fp8 = type(first) is type(down) is FP8Group and run.state is None
    return in_fp8 and down.bases[0].shape(run)[1] <= kernels.fp8_glu.WIDEST


def product(down: Group, gate_up: Tensor, activation: str) -> Any:
    """As the input of `down`."""
    tokens, width = gate_up.shape
    plain = gate_up.new_empty(tokens, width // 2) if down.adapters else None
    return Cast(tokens, plain, kernels.fp8_glu.forward(plain, gate_up, activation))


def backward(
    run: Run, first: Any, down: Any, dy: Tensor, gate_up: Tensor, activation: str, needs_input: bool
) -> tuple[Any, Pending]:
    dproduct, pending = down.backward(run, dy)
    (tokens, width), plain = dproduct.shape, None
    rows = kernels.fp8.Rows.empty(tokens, width, dy) if down.trains_weights(run) else None
    rebuilt = Cast(tokens, dproduct if down.adapters else None, rows)
    if first.reads_plain_gradient(run):
        plain = gate_up if run.recomputed else torch.empty_like(gate_up)
    dgate_up = Cast(tokens, plain, kernels.fp8_glu.backward(plain, rebuilt.plain, rows, dproduct, gate_up, activation))
    if pending:
        pending(rebuilt)
    del dproduct, rebuilt, rows, pending
    return first.backward(run, dgate_up, needs_input)
