"""The divergences of `linear_divergence`, for a caller who has the log-probabilities. Not public."""

from typing import Any

import torch
from torch import Tensor

from liger_patch import kernels
from liger_patch.ops import _checks as check
from liger_patch.ops._dispatch import first_order_only, fusable, saveable
from liger_patch.reference import divergence as reference


def logprob_divergence(
    op: str,
    student: Tensor,
    teacher: Tensor,
    labels: Tensor | None = None,
    *,
    beta: float = 0.0,
    eps: float | None = None,
    ignore_index: int = -100,
    summed: bool = True,
) -> Tensor:
    """The fp32 term of each element of `[..., V]`, or their sum. The teacher gets no gradient. `op` goes into errors.

    With an `eps`, `teacher` holds probabilities, and their logs are taken of no less than that.
    """
    check.rows(op, "the input", student)
    check.tensor(op, "the target", teacher, student.shape)
    beta, counted = check.number(op, "beta", beta, 0, 1), None
    floor = None if eps is None else max(check.number(op, "eps", eps, 0), torch.finfo(torch.float32).tiny)
    if labels is not None:
        check.tensor(op, "labels", labels, student.shape[:-1], check.INTEGERS)
        check.integer(op, "ignore_index", ignore_index, *check.INT64_RANGE)
        counted = labels.flatten() != ignore_index
    for name, x in (("the target", teacher), ("labels", labels)):
        if x is not None and x.device != student.device:
            raise ValueError(f"{op}: {name} is on {x.device} and the input on {student.device}; expected one device")
    matrices = [x.reshape(x.shape[:-1].numel(), x.shape[-1]) for x in (student, saveable(teacher.detach()))]
    run: Any = _Divergence.apply if fusable(("linear_divergence",), *matrices) else reference.logprob_divergence
    loss = run(*matrices, counted, summed, beta, floor)
    return loss if summed else loss.view(student.shape)


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        student: Tensor,
        teacher: Tensor,
        counted: Tensor | None,
        summed: bool,
        beta: float,
        floor: float | None,
    ) -> Tensor:
        ctx.save_for_backward(student if beta else None, teacher, counted)
        ctx.settings = student.dtype, beta, floor
        return kernels.logprob_divergence.forward(student, teacher, counted, summed, beta, floor)

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("the divergence")
        return kernels.logprob_divergence.backward(dloss, *ctx.saved_tensors, *ctx.settings), *[None] * 5
