"""A distillation loss from two models' heads, without the full logits of either."""

from typing import Any, cast

import torch
from torch import Tensor

from liger_patch import kernels, reference
from liger_patch.kernels.launcher import opaque
from liger_patch.ops import _checks as check
from liger_patch.ops import _head_chunks as head
from liger_patch.ops._cross_entropy import checked_settings, reduced
from liger_patch.ops._dispatch import define, first_order_only, present, saveable, select
from liger_patch.reference.divergence import divergence_to_gradient

Operands = tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor, Tensor | None, Tensor]  # as `sweep` takes them
Settings = tuple[float, float, float | None, float | None]  # beta, temperature, softcap, teacher_softcap
# Reverse KL's gradient grows with the loss, where the others' stay below 1, so it is lifted less.
REVERSE_HEADROOM = 16


def linear_divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    labels: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    num_items_in_batch: Tensor | float | None = None,
) -> Tensor:
    """The fp32 divergence of a student's predictions from a teacher's, for hidden `[..., H]` and weight `[V, H]`.

    `beta` 0 gives KL(teacher, student), 1 the reverse, and a value between them the generalised Jensen-Shannon
    divergence. `labels` only say which tokens count. The teacher may have another H and dtype, and gets no gradient.
    """
    op = "linear_divergence"
    checked_settings(op, ignore_index, 0.0, None, 0.0, reduction, num_items_in_batch)
    settings = (
        check.number(op, "beta", beta, 0, 1),
        check.positive(op, "temperature", temperature),
        check.optional_positive(op, "softcap", softcap),
        check.optional_positive(op, "teacher_softcap", teacher_softcap),
    )
    check.rows(op, "hidden", hidden)
    if labels is None:
        labels, ignore_index = torch.zeros(hidden.shape[:-1], dtype=torch.int64, device=hidden.device), -1
    hidden = head.checked_input(op, hidden, weight, bias, labels)
    if not weight.shape[0]:
        raise ValueError(f"{op}: weight has no rows; expected at least one class")
    check.tensor(op, "teacher_hidden", teacher_hidden, (*labels.shape, "H"))
    check.tensor(op, "teacher_weight", teacher_weight, (weight.shape[0], teacher_hidden.shape[-1]))
    teacher_hidden = head.checked_input(f"{op}, the teacher", teacher_hidden, teacher_weight, teacher_bias, labels)
    teacher = {"teacher_hidden": teacher_hidden, "teacher_weight": teacher_weight, "teacher_bias": teacher_bias}
    traits = present(beta=beta > 0, temperature=temperature != 1, softcap=softcap or teacher_softcap)
    run = select(op, traits, hidden=hidden, weight=weight, bias=bias, **teacher, labels=labels)
    detached = [None if x is None else x.detach() for x in teacher.values()]
    loss = run(hidden, weight, bias, *detached, labels.flatten() != ignore_index, reduction != "none", *settings)
    return reduced(loss, labels, ignore_index, reduction, num_items_in_batch)


def _outputs(hidden: Tensor, weight: Tensor, wanted: list[bool]) -> list[Tensor]:
    wide = torch.promote_types(hidden.dtype, torch.float32)
    return [hidden.new_zeros(hidden.shape[0], dtype=wide), *head.new_gradients(hidden, weight, wanted)]


@opaque(lambda wanted, hidden, weight, *_: _outputs(hidden, weight, wanted))
def sweep(
    wanted: list[bool],
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    counted: Tensor,
    scale: Tensor | None,
    backend: str,
    beta: float,
    temperature: float,
    softcap: float | None,
    teacher_softcap: float | None,
) -> list[Tensor]:
    """Each row's loss, and the `wanted` gradients of `temperature * sum(scale * loss)` for hidden, weight and bias."""
    losses, *gradients = _outputs(hidden, weight, wanted)
    wider = max(hidden, teacher_hidden, key=Tensor.element_size)
    if not (chunks := head.chunks_of(counted.nonzero()[:, 0], wider, weight, wanted[1], backend)):
        return [losses, *(x.zero_() for x in gradients)]
    to_gradient = kernels.divergence.to_gradient if backend == "triton" else head.in_slices(divergence_to_gradient)
    weight, settings = weight.to(hidden.dtype), (beta, temperature, softcap, teacher_softcap)
    teacher = head.logits_of(chunks, teacher_hidden, teacher_weight.to(teacher_hidden.dtype), teacher_bias)
    for index, (rows, inputs, logits) in enumerate(head.logits_of(chunks, hidden, weight, bias)):
        row_scale = None if scale is None else scale[rows]
        losses[rows] = to_gradient(logits, next(teacher)[2], row_scale, *settings).to(losses.dtype)
        head.add_gradients(gradients, wanted, index == 0, rows, inputs, logits, weight, backend)
    return [losses, *gradients]


class _Divergence(torch.autograd.Function):
    """A sum's gradients are made in the forward pass. For a loss per row, the backward pass forms the logits again."""

    @staticmethod
    def forward(
        ctx: Any, dtypes: list[torch.dtype | None], summed: bool, backend: str, settings: Settings, *given: Any
    ) -> Tensor:
        tensors = cast(Operands, given)
        ctx.dtypes, ctx.summed, ctx.backend, ctx.settings = dtypes, summed, backend, settings
        ctx.headroom = REVERSE_HEADROOM if settings[0] == 1 else 1
        wanted = head.which_wanted(dtypes) if summed else [False] * 3
        scale = torch.full_like(tensors[-1], head.LIFT / ctx.headroom, dtype=torch.float32) if any(wanted) else None
        losses, *gradients = sweep(wanted, *tensors, scale, backend, *settings)
        ctx.save_for_backward(*gradients if summed else tensors)
        return losses.sum() if summed else losses

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("linear_divergence")
        if ctx.summed:
            gradients, factor = ctx.saved_tensors, dloss / head.LIFT
        else:
            tensors, wanted = cast(Operands, ctx.saved_tensors), head.which_wanted(ctx.dtypes)
            scale, factor = head.lifted(dloss, tensors[-1], False)
            _, *gradients = sweep(wanted, *tensors, scale / ctx.headroom, ctx.backend, *ctx.settings)
        factor = factor * (ctx.headroom / ctx.settings[1])
        return *[None] * 4, *head.finished(gradients, factor, ctx.dtypes, ctx.backend), *[None] * 4


def _chunked(backend: str, *args: Any) -> Tensor:
    student, teacher, (counted, summed), settings = args[:3], args[3:6], args[6:8], args[8:]
    if not (head.can_chunk(*student[:2]) and head.can_chunk(*teacher[:2])):
        return reference.linear_divergence(*args)
    if not summed:
        teacher = tuple(None if x is None else saveable(x) for x in teacher)
    return _Divergence.apply(head.gradient_dtypes(*student), summed, backend, settings, *student, *teacher, counted)


TRAITS = ("beta", "temperature", "softcap")
define("linear_divergence", lambda *args: _chunked("triton", *args), TRAITS, lambda *args: _chunked("torch", *args))
