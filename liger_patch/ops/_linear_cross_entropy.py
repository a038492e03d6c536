"""The head and its loss, without the full logits."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch import kernels, reference, registry
from liger_patch.kernels.launcher import opaque
from liger_patch.ops import _cross_entropy as ce
from liger_patch.ops import _head_chunks as head
from liger_patch.ops._cross_entropy import TRAITS, Asked, Settings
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
    class_weight: Tensor | None = None,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
) -> Any:
    """`cross_entropy(linear(hidden, weight, bias), labels, ...)` for hidden `[..., H]` and weight `[V, H]`."""
    op = "linear_cross_entropy"
    hidden = head.checked_input(op, hidden, weight, bias, labels)
    settings = ce.checked_settings(op, ignore_index, label_smoothing, softcap, z_loss, reduction, num_items_in_batch)
    class_weight = ce.checked_class_weight(op, class_weight, weight.shape[0], hidden.dtype)
    asked = Asked(return_z_loss, return_token_accuracy, return_predicted_tokens)
    traits = ce.traits_of(settings, class_weight, asked)
    run = select(op, traits, hidden=hidden, weight=weight, bias=bias, labels=labels, class_weight=class_weight)
    safe, refuse_bad_labels = ce.screened(op, labels, weight.shape[0], ignore_index)
    if class_weight is not None and reduction == "mean" and num_items_in_batch is None:
        class_weight = ce.normalised(class_weight, safe, ignore_index)
    result = run(hidden, weight, bias, safe, reduction != "none", *settings, *ce.extras(class_weight, asked))
    refuse_bad_labels()
    loss, *statistics = result if any(asked) else (result,)
    return ce.finished(loss, statistics, asked, labels, settings, reduction, num_items_in_batch)


def linear_cross_entropy_of_rows(
    rows: Tensor,
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    softcap: float | None,
    num_items_in_batch: Tensor | float | None,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
) -> Any:
    """The mean loss for a caller that has found the labelled `rows` and checked their labels. It waits for nothing."""
    op = "linear_cross_entropy"
    settings = ce.checked_settings(op, ignore_index, 0.0, softcap, 0.0, "mean", num_items_in_batch)
    hidden = head.checked_input(op, hidden, weight, bias, labels)
    asked = Asked(False, return_token_accuracy, return_predicted_tokens)
    traits = ce.traits_of(settings, None, asked)
    run = select(op, traits, hidden=hidden, weight=weight, bias=bias, labels=labels)
    name = registry.chosen_name(op, hidden.device, hidden.dtype, traits)
    # Other people's implementations take no `rows`.
    run = functools.partial(_chunked, name, rows=rows) if name in head.CHUNK_BYTES else run
    result = run(hidden, weight, bias, labels.long(), True, *settings, *ce.extras(None, asked))
    loss, *statistics = result if any(asked) else (result,)
    count = len(rows) if num_items_in_batch is None else num_items_in_batch
    return ce.finished(loss, statistics, asked, labels, settings, "mean", count)


def _outputs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    class_weight: Tensor | None,
    labelled: Tensor | None,
    scale: Tensor | None,
    wanted: list[bool],
    statistics: bool,
    *_: Any,
) -> list[Tensor]:
    losses = hidden.new_zeros(labels.shape, dtype=torch.promote_types(hidden.dtype, torch.float32))
    more = (torch.zeros_like(losses), labels.new_zeros(labels.shape)) if statistics else ()
    return [*head.new_gradients(hidden, weight, wanted), losses, *more]


@opaque(_outputs)
def sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    class_weight: Tensor | None,
    labelled: Tensor | None,
    scale: Tensor | None,
    wanted: list[bool],
    statistics: bool,
    defer: bool,
    backend: str,
    ignore_index: int,
    smoothing: float,
    softcap: float | None,
    z_loss: float,
) -> list[Tensor]:
    """The `wanted` gradients of `sum(scale * loss)` for hidden, weight and bias, in fp32, then the rows' losses.

    The rows' `statistics` follow if asked for. With `defer`, which takes `labelled` rows as one chunk, that chunk's
    gradient and hidden states come first.
    """
    outputs = _outputs(hidden, weight, bias, labels, class_weight, labelled, scale, wanted, statistics)
    gradients, per_row = outputs[:3], outputs[3:]
    labelled = head.labelled_rows(labels, ignore_index) if labelled is None else labelled
    if not (chunks := (labelled,) if defer else head.chunks_of(labelled, hidden, weight, wanted[1], backend)):
        return [*(x.zero_() for x in gradients), *per_row]
    weight = weight.to(hidden.dtype)
    is_plain = bias is None and class_weight is None and not (statistics or smoothing or softcap or z_loss)
    if scale is not None and is_plain and backend == "triton" and kernels.head_product.suits(weight, len(chunks[0])):
        for index, (rows, inputs, dlogits) in enumerate(head.room_for_logits(chunks, hidden, len(weight))):
            per_row[0][rows], totals = kernels.head_product.to_gradient(dlogits, inputs, weight, labels[rows])
            factors = (scale[rows] / totals)[:, None]
            head.add_gradients(gradients, wanted, index == 0, rows, inputs, dlogits, weight, backend, factors)
        return [dlogits, inputs * factors, *outputs] if defer else outputs
    function = kernels.cross_entropy.to_gradient if backend == "triton" else cross_entropy_to_gradient
    of_rows = functools.partial(function, class_weight=class_weight, statistics=statistics)
    to_gradient = of_rows if backend == "triton" else head.in_slices(of_rows)
    for index, (rows, inputs, logits) in enumerate(head.logits_of(chunks, hidden, weight, bias)):
        parts = to_gradient(logits, labels[rows], None if scale is None else scale[rows], smoothing, softcap, z_loss)
        for whole, part in zip(per_row, parts, strict=True):
            whole[rows] = part
        head.add_gradients(gradients, wanted, index == 0, rows, inputs, logits, weight, backend)
    return [logits, inputs, *outputs] if defer else outputs


def _heaviest(class_weight: Tensor, labels: Tensor, settings: Settings) -> Tensor:
    """How much the weights enlarge the logits' gradient. A chunk holds it without that factor, to stay within fp16.

    A class that is no label counts only through smoothing. Weights by inverse frequency make it huge, or infinite.
    """
    ignore_index, smoothing, _, z_loss = settings
    heaviest = F.pad(ce.weights_of(labels, class_weight, ignore_index).abs(), (0, 1)).max()  # there may be no rows
    if smoothing:
        heaviest = (1 - smoothing) * heaviest + smoothing * class_weight.abs().mean()
    return heaviest.clamp(min=1 if z_loss else 1e-30)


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
        class_weight: Tensor | None,
        rows: Tensor | None,
        dtypes: list[torch.dtype | None],
        statistics: bool,
        backend: str,
        settings: Settings,
    ) -> Any:
        scale = torch.full_like(labels, head.LIFT, dtype=torch.float32) if any(head.which_wanted(dtypes)) else None
        heaviest, defer = None, False
        if scale is not None and class_weight is not None:
            heaviest = _heaviest(class_weight, labels, settings)
            scale = scale / heaviest
        if dtypes[1] is not None:
            rows, defer = _rows_to_defer(hidden, weight, labels, rows, settings[0], backend)
        ctx.dtypes, ctx.backend = [dtypes[0], None, dtypes[2]] if defer else dtypes, backend
        ctx.deferred_dtype = dtypes[1] if defer else None
        wanted, kept = head.which_wanted(ctx.dtypes), 5 if defer else 3
        outputs = sweep(
            hidden, weight, bias, labels, class_weight, rows, scale, wanted, statistics, defer, backend, *settings
        )
        ctx.save_for_backward(heaviest, *outputs[:kept])
        return _results(ctx, outputs[kept].sum(), *outputs[kept + 1 :])

    @staticmethod
    def backward(ctx: Any, dloss: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("linear_cross_entropy")
        heaviest, *saved = ctx.saved_tensors
        factor = dloss / head.LIFT if heaviest is None else dloss / head.LIFT * heaviest
        dhidden, dweight, dbias = head.finished(saved[-3:], factor, ctx.dtypes, ctx.backend)
        if ctx.deferred_dtype is not None:
            dlogits, inputs = saved[:2]
            dweight = inputs.new_empty(dlogits.shape[1], inputs.shape[1], dtype=ctx.deferred_dtype)
            head.multiply_into(dweight, dlogits.T, head.scaled(inputs, factor, dlogits.dtype, ctx.backend), ctx.backend)
        return dhidden, dweight, dbias, *[None] * 7


class _RowLosses(torch.autograd.Function):
    """The rows' weights are not known in the forward pass, so the backward pass forms the logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        class_weight: Tensor | None,
        dtypes: list[torch.dtype | None],
        statistics: bool,
        backend: str,
        settings: Settings,
    ) -> Any:
        inputs = hidden, weight, bias, labels, class_weight
        ctx.save_for_backward(*inputs)
        ctx.dtypes, ctx.backend, ctx.settings = dtypes, backend, settings
        return _results(ctx, *sweep(*inputs, None, None, [False] * 3, statistics, False, backend, *settings)[3:])

    @staticmethod
    def backward(ctx: Any, dloss: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("linear_cross_entropy")
        (hidden, weight, bias, labels, class_weight), wanted = ctx.saved_tensors, head.which_wanted(ctx.dtypes)
        inputs = hidden, weight, bias, labels, class_weight
        scale, factor = head.lifted(dloss, labels, ctx.settings[0])
        if class_weight is not None:
            heaviest = _heaviest(class_weight, labels, ctx.settings)
            scale, factor = scale / heaviest, factor * heaviest
        gradients = sweep(*inputs, None, scale, wanted, False, False, ctx.backend, *ctx.settings)[:3]
        return *head.finished(gradients, factor, ctx.dtypes, ctx.backend), *[None] * 6


def _results(ctx: Any, loss: Tensor, *statistics: Tensor) -> Any:
    if not statistics:
        return loss
    ctx.mark_non_differentiable(*statistics)
    return loss, *statistics


def _chunked(
    backend: str,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    summed: bool,
    *rest: Any,
    rows: Tensor | None = None,
) -> Any:
    if not head.can_chunk(hidden, weight):
        return reference.linear_cross_entropy(hidden, weight, bias, labels, summed, *rest)
    settings, (class_weight, statistics) = rest[:4], rest[4:] or (None, False)
    inputs, dtypes = (hidden, weight, bias, labels, class_weight), head.gradient_dtypes(hidden, weight, bias)
    if summed:
        return _SummedLoss.apply(*inputs, rows, dtypes, statistics, backend, settings)
    return _RowLosses.apply(*inputs, dtypes, statistics, backend, settings)


define("linear_cross_entropy", lambda *args: _chunked("triton", *args), TRAITS, lambda *args: _chunked("torch", *args))
