"""The head and its loss, without the full logits."""

import functools
from typing import Any

import torch
from torch import Tensor

from liger_patch import kernels, reference, registry
from liger_patch.kernels.launcher import opaque
from liger_patch.ops import _head_chunks as head
from liger_patch.ops._cross_entropy import TRAITS, Settings, checked_settings, reduced, screened, traits_of
from liger_patch.ops._dispatch import define, first_order_only, select
from liger_patch.reference.loss import cross_entropy_to_gradient


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    num_items_in_batch: Tensor | float | None = None,
) -> Tensor:
    """`cross_entropy(linear(hidden, weight, bias), labels, ...)` for hidden `[..., H]` and weight `[V, H]`."""
    op = "linear_cross_entropy"
    hidden = head.checked_input(op, hidden, weight, bias, labels)
    settings = checked_settings(op, ignore_index, label_smoothing, softcap, z_loss, reduction, num_items_in_batch)
    run = select(op, traits_of(settings), hidden=hidden, weight=weight, bias=bias, labels=labels)
    safe, refuse_bad_labels = screened(op, labels, weight.shape[0], ignore_index)
    loss = run(hidden, weight, bias, safe, reduction != "none", *settings)
    refuse_bad_labels()
    return reduced(loss, labels, ignore_index, reduction, num_items_in_batch)


def linear_cross_entropy_of_rows(
    rows: Tensor,
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    softcap: float | None,
    num_items_in_batch: Tensor | float | None,
) -> Tensor:
    """The mean loss for a caller that has found the labelled `rows` and checked their labels. It waits for nothing."""
    op = "linear_cross_entropy"
    settings = checked_settings(op, ignore_index, 0.0, softcap, 0.0, "mean", num_items_in_batch)
    hidden = head.checked_input(op, hidden, weight, bias, labels)
    run = select(op, traits_of(settings), hidden=hidden, weight=weight, bias=bias, labels=labels)
    name = registry.chosen_name(op, hidden.device, hidden.dtype, traits_of(settings))
    # Other people's implementations take no `rows`.
    run = functools.partial(_chunked, name, rows=rows) if name in head.CHUNK_BYTES else run
    loss = run(hidden, weight, bias, labels.long(), True, *settings)
    return reduced(loss, labels, ignore_index, "mean", len(rows) if num_items_in_batch is None else num_items_in_batch)


def _outputs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    labelled: Tensor | None,
    scale: Tensor | None,
    wanted: list[bool],
    *_: Any,
) -> list[Tensor]:
    wide = torch.promote_types(hidden.dtype, torch.float32)
    return [hidden.new_zeros(labels.shape, dtype=wide), *head.new_gradients(hidden, weight, wanted)]


@opaque(_outputs)
def sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    labelled: Tensor | None,
    scale: Tensor | None,
    wanted: list[bool],
    defer: bool,
    backend: str,
    ignore_index: int,
    smoothing: float,
    softcap: float | None,
    z_loss: float,
) -> list[Tensor]:
    """Each row's loss, and the `wanted` gradients of `sum(scale * loss)` for hidden, weight and bias, in fp32.

    With `defer`, which takes `labelled` rows as one chunk, that chunk's gradient and hidden states follow.
    """
    losses, *gradients = _outputs(hidden, weight, bias, labels, labelled, scale, wanted)
    labelled = head.labelled_rows(labels, ignore_index) if labelled is None else labelled
    if not (chunks := (labelled,) if defer else head.chunks_of(labelled, hidden, weight, wanted[1], backend)):
        return [losses, *(x.zero_() for x in gradients)]
    to_gradient = (
        kernels.cross_entropy.to_gradient if backend == "triton" else head.in_slices(cross_entropy_to_gradient)
    )
    weight = weight.to(hidden.dtype)
    for index, (rows, inputs, logits) in enumerate(head.logits_of(chunks, hidden, weight, bias)):
        row_scale = None if scale is None else scale[rows]
        losses[rows] = to_gradient(logits, labels[rows], row_scale, smoothing, softcap, z_loss)
        head.add_gradients(gradients, wanted, index == 0, rows, inputs, logits, weight, backend)
    return [losses, *gradients, *((logits, inputs) if defer else ())]


def _rows_to_defer(
    hidden: Tensor, weight: Tensor, labels: Tensor, rows: Tensor | None, ignore_index: int, backend: str
) -> tuple[Tensor | None, bool]:
    """The labelled rows if they are known by now, and whether the weight's gradient waits for the backward pass.

    The fp32 gradient is as large as 2H rows of bf16 logits. Where all rows fit in that room, one later matmul gives
    the gradient in its final dtype and scale, which saves three passes over it.
    """
    # The incoming gradient then goes into a factor, for which fp16 lacks the range. Compiled code cannot count rows.
    dtypes = (torch.bfloat16,) if backend == "triton" else (torch.bfloat16, torch.float32)
    if hidden.dtype not in dtypes or weight.dtype == torch.float16 or torch.compiler.is_compiling():
        return rows, False
    rows = head.labelled_rows(labels, ignore_index) if rows is None else rows
    room = 4 * weight.shape[1] // hidden.element_size()
    return rows, 0 < len(rows) <= head.rows_per_chunk(hidden, weight, True, backend) + room


class _SummedLoss(torch.autograd.Function):
    """Its gradients are made in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        rows: Tensor | None,
        dtypes: list[torch.dtype | None],
        backend: str,
        settings: Settings,
    ) -> Tensor:
        scale = torch.full_like(labels, head.LIFT, dtype=torch.float32) if any(head.which_wanted(dtypes)) else None
        defer = False
        if dtypes[1] is not None:
            rows, defer = _rows_to_defer(hidden, weight, labels, rows, settings[0], backend)
        ctx.dtypes, ctx.backend = [dtypes[0], None, dtypes[2]] if defer else dtypes, backend
        ctx.deferred_dtype = dtypes[1] if defer else None
        wanted = head.which_wanted(ctx.dtypes)
        losses, *saved = sweep(hidden, weight, bias, labels, rows, scale, wanted, defer, backend, *settings)
        ctx.save_for_backward(*saved)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("linear_cross_entropy")
        saved, factor = ctx.saved_tensors, dloss / head.LIFT
        dhidden, dweight, dbias = head.finished(saved[:3], factor, ctx.dtypes, ctx.backend)
        if ctx.deferred_dtype is not None:
            dlogits, inputs = saved[3:]
            dweight = inputs.new_empty(dlogits.shape[1], inputs.shape[1], dtype=ctx.deferred_dtype)
            head.multiply_into(dweight, dlogits.T, head.scaled(inputs, factor, inputs.dtype, ctx.backend), ctx.backend)
        return dhidden, dweight, dbias, *[None] * 5


class _RowLosses(torch.autograd.Function):
    """The rows' weights are not known in the forward pass, so the backward pass forms the logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        dtypes: list[torch.dtype | None],
        backend: str,
        settings: Settings,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, labels)
        ctx.dtypes, ctx.backend, ctx.settings = dtypes, backend, settings
        return sweep(hidden, weight, bias, labels, None, None, [False] * 3, False, backend, *settings)[0]

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("linear_cross_entropy")
        (hidden, weight, bias, labels), wanted = ctx.saved_tensors, head.which_wanted(ctx.dtypes)
        scale, factor = head.lifted(dloss, labels, ctx.settings[0])
        _, *gradients = sweep(hidden, weight, bias, labels, None, scale, wanted, False, ctx.backend, *ctx.settings)
        return *head.finished(gradients, factor, ctx.dtypes, ctx.backend), *[None] * 4


def _chunked(
    backend: str,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    summed: bool,
    *settings: Any,
    rows: Tensor | None = None,
) -> Tensor:
    if not head.can_chunk(hidden, weight):
        return reference.linear_cross_entropy(hidden, weight, bias, labels, summed, *settings)
    dtypes = head.gradient_dtypes(hidden, weight, bias)
    if summed:
        return _SummedLoss.apply(hidden, weight, bias, labels, rows, dtypes, backend, settings)
    return _RowLosses.apply(hidden, weight, bias, labels, dtypes, backend, settings)


define("linear_cross_entropy", lambda *args: _chunked("triton", *args), TRAITS, lambda *args: _chunked("torch", *args))
