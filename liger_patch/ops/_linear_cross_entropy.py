"""The head and its loss, a chunk of rows at a time, so that memory does not grow as tokens x vocabulary."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from liger_patch import kernels, reference, registry
from liger_patch.kernels.launcher import cdiv, opaque
from liger_patch.ops import _checks as check
from liger_patch.ops._cross_entropy import TRAITS, Settings, checked_settings, reduced, screened, traits_of
from liger_patch.ops._dispatch import autocast_dtype, define, first_order_only, select
from liger_patch.ops._projection import product_into
from liger_patch.reference.loss import cross_entropy_to_gradient

# Matmuls need thousands of rows to reach full speed. Plain torch gets fewer logits, as it makes fp32 copies of them.
CHUNK_ROWS = 4096
CHUNK_BYTES = {"triton": 2**31, "torch": 2**26}
# Probabilities near 1/vocabulary are below fp16's normal range, so a chunk holds its gradient times this.
LIFT = 1024.0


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
    hidden = checked_input(op, hidden, weight, bias, labels)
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
    hidden = checked_input(op, hidden, weight, bias, labels)
    run = select(op, traits_of(settings), hidden=hidden, weight=weight, bias=bias, labels=labels)
    name = registry.chosen_name(op, hidden.device, hidden.dtype, traits_of(settings))
    # Other people's implementations take no `rows`.
    run = functools.partial(_chunked, name, rows=rows) if name in CHUNK_BYTES else run
    loss = run(hidden, weight, bias, labels.long(), True, *settings)
    return reduced(loss, labels, ignore_index, "mean", len(rows) if num_items_in_batch is None else num_items_in_batch)


def checked_input(op: str, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
    """`hidden` as a matrix, in the dtype of the product."""
    check.rows(op, "hidden", hidden)
    check.tensor(op, "weight", weight, ("vocabulary", hidden.shape[-1]))
    if bias is not None:
        check.tensor(op, "bias", bias, weight.shape[:1])
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and autocast_dtype(tensor) != autocast_dtype(hidden):
            raise TypeError(f"{op}: {name} is {tensor.dtype}, hidden {hidden.dtype}; expected one dtype, or autocast")
    check.tensor(op, "labels", labels, hidden.shape[:-1], check.INTEGERS)
    return hidden.to(autocast_dtype(hidden)).reshape(labels.numel(), hidden.shape[-1])


def can_chunk(hidden: Tensor, weight: Tensor) -> bool:
    return not hidden.is_meta and all(type(t) in (Tensor, torch.nn.Parameter) for t in (hidden, weight))


def rows_per_chunk(hidden: Tensor, weight: Tensor, trains_weight: bool, backend: str) -> int:
    classes, width = weight.shape
    # A frozen weight has no gradient to pass over for each chunk, so its chunks need only fill the GPU once.
    most = CHUNK_ROWS if trains_weight else min(CHUNK_ROWS, max(CHUNK_ROWS // 4, CHUNK_ROWS * 1024 // max(width, 1)))
    return max(1, min(most, CHUNK_BYTES[backend] // (classes * hidden.element_size())))


def logits_of(
    chunks: Sequence[Tensor], hidden: Tensor, weight: Tensor, bias: Tensor | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each chunk's rows, hidden states and logits. The logits share one buffer, sized for the first chunk."""
    classes = weight.shape[0]
    # Rows start on 128-byte lines whatever the vocabulary, which the fast matmuls need.
    buffer = hidden.new_empty(len(chunks[0]), cdiv(classes, 64) * 64)
    for rows in chunks:
        inputs, logits = hidden.index_select(0, rows), buffer[: len(rows), :classes]
        if bias is None:
            torch.mm(inputs, weight.T, out=logits)
        else:
            torch.addmm(bias.to(hidden.dtype), inputs, weight.T, out=logits)
        yield rows, inputs, logits


def new_gradients(hidden: Tensor, weight: Tensor, wanted: list[bool]) -> list[Tensor]:
    """For hidden, weight and bias, in fp32. One that is not `wanted` has no elements."""
    wide = torch.promote_types(hidden.dtype, torch.float32)
    return [
        hidden.new_zeros(hidden.shape if wanted[0] else 0, dtype=wide),
        hidden.new_empty(weight.shape if wanted[1] else 0, dtype=wide),  # the first chunk overwrites it
        hidden.new_zeros(weight.shape[0] if wanted[2] else 0, dtype=wide),
    ]


def add_gradients(
    gradients: list[Tensor],
    wanted: list[bool],
    first: bool,
    rows: Tensor,
    inputs: Tensor,
    dlogits: Tensor,
    weight: Tensor,
) -> None:
    dhidden, dweight, dbias = gradients
    if wanted[0]:
        dhidden.index_copy_(0, rows, product_into(dhidden.new_empty(inputs.shape), dlogits, weight))
    if wanted[1]:
        product_into(dweight, dlogits.T, inputs, keep=not first)
    if wanted[2]:
        dbias += dlogits.sum(0, dtype=dbias.dtype)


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
    return [hidden.new_zeros(labels.shape, dtype=wide), *new_gradients(hidden, weight, wanted)]


@opaque(_outputs)
def sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    labelled: Tensor | None,
    scale: Tensor | None,
    wanted: list[bool],
    may_defer: bool,
    backend: str,
    ignore_index: int,
    smoothing: float,
    softcap: float | None,
    z_loss: float,
) -> list[Tensor]:
    """Each row's loss, and the `wanted` gradients of `sum(scale * loss)` for hidden, weight and bias, in fp32.

    If it defers the weight's gradient, the two factors of that follow, to be multiplied as `first.T @ second`. How many
    outputs there are then depends on the labels, so compiled code must not pass `may_defer`.
    """
    labelled = (labels != ignore_index).nonzero()[:, 0] if labelled is None else labelled
    most, width = rows_per_chunk(hidden, weight, wanted[1], backend), weight.shape[1]
    # The fp32 gradient is as large as 2H rows of logits. Where all rows fit in that room, one later matmul gives the
    # gradient in its final dtype and scale, which saves three passes over it.
    defer = may_defer and wanted[1] and 0 < len(labelled) <= most + 2 * width
    wanted = [wanted[0], wanted[1] and not defer, wanted[2]]
    losses, dhidden, dweight, dbias = _outputs(hidden, weight, bias, labels, labelled, scale, wanted)
    if len(labelled) == 0:
        return [losses, dhidden, dweight.zero_(), dbias]
    to_gradient = kernels.cross_entropy.to_gradient if backend == "triton" else cross_entropy_to_gradient
    weight, chunks = weight.to(hidden.dtype), labelled.tensor_split(1 if defer else cdiv(len(labelled), most))
    for index, (rows, inputs, logits) in enumerate(logits_of(chunks, hidden, weight, bias)):
        row_scale = None if scale is None else scale[rows]
        losses[rows] = to_gradient(logits, labels[rows], row_scale, smoothing, softcap, z_loss)
        add_gradients([dhidden, dweight, dbias], wanted, index == 0, rows, inputs, logits, weight)
    return [losses, dhidden, dweight, dbias, *((logits, inputs) if defer else ())]


class _LinearCrossEntropy(torch.autograd.Function):
    """A summed loss has its gradients made in the forward pass, while each chunk's logits are at hand.

    Per-row losses cannot, as their weights are not known yet; their backward pass forms the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        rows: Tensor | None,
        summed: bool,
        wanted: list[bool],
        backend: str,
        settings: Settings,
    ) -> Tensor:
        early = wanted if summed else [False] * 3
        scale = torch.full_like(labels, LIFT, dtype=torch.float32) if any(early) else None
        # Deferring puts the incoming gradient into a factor, for which fp16 lacks the range.
        roomy = hidden.dtype == torch.bfloat16 and weight.dtype != torch.float16
        may_defer = roomy and backend == "triton" and not torch.compiler.is_compiling()
        losses, *gradients = sweep(hidden, weight, bias, labels, rows, scale, early, may_defer, backend, *settings)
        ctx.save_for_backward(*(gradients if summed else (hidden, weight, bias, labels)))
        ctx.summed, ctx.wanted, ctx.backend, ctx.settings = summed, wanted, backend, settings
        ctx.dtypes = [None if t is None else t.dtype for t in (hidden, weight, bias)]
        return losses.sum() if summed else losses

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("linear_cross_entropy")
        saved = ctx.saved_tensors
        if not ctx.summed:
            hidden, weight, bias, labels = saved
            dloss = dloss.where(labels != ctx.settings[0], 0)  # what comes for an ignored row may well be NaN
            largest = dloss.abs().max().clamp(min=torch.finfo(dloss.dtype).tiny)
            _, *saved = sweep(
                hidden,
                weight,
                bias,
                labels,
                None,
                dloss / largest * LIFT,
                ctx.wanted,
                False,
                ctx.backend,
                *ctx.settings,
            )
            dloss = largest
        factor, scaled = dloss / LIFT, scaler(ctx.backend)
        results = zip(saved[:3], ctx.dtypes, ctx.wanted, strict=True)
        dhidden, dweight, dbias = (scaled(x, factor, dtype) if wanted else None for x, dtype, wanted in results)
        if len(saved) > 3:
            dlogits, inputs = saved[3], scaled(saved[4], factor, saved[4].dtype)
            total = inputs.new_empty(dlogits.shape[1], inputs.shape[1], dtype=ctx.dtypes[1])
            dweight = product_into(total, dlogits.T, inputs)
        return dhidden, dweight, dbias, None, None, None, None, None, None


def scaler(backend: str) -> Callable[[Tensor, Tensor, torch.dtype], Tensor]:
    return kernels.cross_entropy.scaled if backend == "triton" else _scaled


def _scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return (x * factor).where(x != 0, 0).to(dtype)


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
    if not can_chunk(hidden, weight):
        return reference.linear_cross_entropy(hidden, weight, bias, labels, summed, *settings)
    wanted = [t is not None and t.requires_grad and torch.is_grad_enabled() for t in (hidden, weight, bias)]
    return _LinearCrossEntropy.apply(hidden, weight, bias, labels, rows, summed, wanted, backend, settings)


define("linear_cross_entropy", lambda *args: _chunked("triton", *args), TRAITS, lambda *args: _chunked("torch", *args))
