"""The divergences of `divergence.py`, from log-probabilities. Nothing is normalised, so each element stands alone."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_patch.kernels.divergence import form_of, over_mixture, weighted
from liger_patch.kernels.launcher import cdiv, launch, strided
from liger_patch.kernels.math import exp, log
from liger_patch.kernels.rows import at, element_tile
from liger_patch.kernels.tiles import row_tile


@triton.jit
def _counted(inside: tl.tensor, counted: tl.tuple, rows: tl.tensor, count: tl.tensor) -> tl.tensor:
    if counted is not None:
        inside &= tl.load(counted[0] + rows * counted[1], rows < count, other=0)[:, None]
    return inside


@triton.jit
def _logs(matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(at(matrix, rows, columns), mask, -float("inf")).to(tl.float32)


@triton.jit
def _teacher(matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, floor: tl.tensor) -> tl.tuple:
    """p and its log. With a `floor`, the matrix holds p."""
    if floor is None:
        log_p = _logs(matrix, rows, columns, mask)
        p = exp(log_p)
    else:
        p = tl.load(at(matrix, rows, columns), mask, 0).to(tl.float32)
        log_p = log(tl.maximum(p, floor))
    return p, log_p


@triton.jit(do_not_specialize=["count"])
def logprob_divergence_forward(
    out: tl.tensor, student: tl.tuple, teacher: tl.tuple, counted: tl.tuple, count: tl.tensor, width: tl.tensor,
    floor: tl.tensor, p_share: tl.tensor, q_share: tl.tensor,
    KIND: tl.constexpr, SUMMED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    rows, columns, inside = element_tile(count, width, ROWS, BLOCK)
    mask = _counted(inside, counted, rows, count)
    log_q = _logs(student, rows, columns, mask)
    p, log_p = _teacher(teacher, rows, columns, mask, floor)
    if KIND == "forward":
        terms = weighted(p, log_p - log_q)
    elif KIND == "reverse":
        terms = weighted(exp(log_q), log_q - log_p)
    else:
        q_over_m, p_over_m = over_mixture(log_q, log_p, p_share, q_share)
        terms = q_share * weighted(exp(log_q), q_over_m) + p_share * weighted(p, p_over_m)
    if SUMMED:
        tl.store(out + tl.program_id(0), tl.sum(tl.sum(terms, 1), 0))
    else:
        tl.store(out + rows[:, None] * width + columns[None, :], terms, inside)


@triton.jit(do_not_specialize=["count"])
def logprob_divergence_backward(
    dstudent: tl.tuple, dloss: tl.tuple, student: tl.tuple, teacher: tl.tuple, counted: tl.tuple, count: tl.tensor,
    width: tl.tensor, floor: tl.tensor, p_share: tl.tensor, q_share: tl.tensor,
    KIND: tl.constexpr, SUMMED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    rows, columns, inside = element_tile(count, width, ROWS, BLOCK)
    mask = _counted(inside, counted, rows, count)
    upstream = tl.load(dloss[0]) if SUMMED else tl.load(at(dloss, rows, columns), mask, 0)
    p, log_p = _teacher(teacher, rows, columns, mask, floor)
    if KIND == "forward":
        gradient = -p
    else:
        log_q = _logs(student, rows, columns, mask)
        if KIND == "reverse":
            gradient = weighted(exp(log_q), log_q - log_p + 1)
        else:
            gradient = q_share * weighted(exp(log_q), over_mixture(log_q, log_p, p_share, q_share)[0])
    tl.store(at(dstudent, rows, columns), tl.where(mask, gradient * upstream, 0), inside)


def forward(
    student: Tensor, teacher: Tensor, counted: Tensor | None, summed: bool, beta: float, floor: float | None
) -> Tensor:
    """Each element's term, or the sum of them all."""
    (count, width), tile = student.shape, row_tile("logprob_divergence", student.shape[1], student.device)
    programs = cdiv(count, tile.rows) * cdiv(width, tile.block)
    out = student.new_empty(programs if summed else student.shape, dtype=torch.float32)
    launch(logprob_divergence_forward, programs, student.device, out, strided(student), strided(teacher),
           strided(counted), count, width, floor, *form_of(beta), summed, **tile.options)
    return out.sum() if summed else out


def backward(
    dloss: Tensor, student: Tensor | None, teacher: Tensor, counted: Tensor | None, dtype: torch.dtype, beta: float,
    floor: float | None,
) -> Tensor:
    """The student's gradient, in `dtype`. Forward KL does without `student`."""
    (count, width), dstudent = teacher.shape, teacher.new_empty(teacher.shape, dtype=dtype)
    tile = row_tile("logprob_divergence_backward", width, teacher.device)
    launch(logprob_divergence_backward, cdiv(count, tile.rows) * cdiv(width, tile.block), teacher.device,
           strided(dstudent), strided(dloss), strided(student), strided(teacher), strided(counted), count, width, floor,
           *form_of(beta), dloss.dim() == 0, **tile.options)
    return dstudent
