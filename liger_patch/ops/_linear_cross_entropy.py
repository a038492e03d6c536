"""The head and its loss, a chunk of rows at a time, so that memory does not grow as tokens x vocabulary."""

from typing import Any

import torch
from torch import Tensor

from liger_patch import kernels, reference
from liger_patch.kernels.launcher import cdiv, opaque
from liger_patch.ops import _checks as check
from liger_patch.ops._cross_entropy import TRAITS, Settings, checked_settings, reduced, screened, traits_of
from liger_patch.ops._dispatch import autocast_dtype, define, first_order_only, select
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
    check.rows(op, "hidden", hidden)
    check.tensor(op, "weight", weight, ("vocabulary", hidden.shape[-1]))
    if bias is not None:
        check.tensor(op, "bias", bias, weight.shape[:1])
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and autocast_dtype(tensor) != autocast_dtype(hidden):
            raise TypeError(f"{op}: {name} is {tensor.dtype}, hidden {hidden.dtype}; expected one dtype, or autocast")
    settings = checked_settings(op, ignore_index, label_smoothing, softcap, z_loss, reduction, num_items_in_batch)
    check.tensor(op, "labels", labels, hidden.shape[:-1], check.INTEGERS)
    hidden = hidden.to(autocast_dtype(hidden)).reshape(labels.numel(), hidden.shape[-1])
    run = select(op, traits_of(settings), hidden=hidden, weight=weight, bias=bias, labels=labels)
    safe, refuse_bad_labels = screened(op, labels, weight.shape[0], ignore_index)
    loss = run(hidden, weight, bias, safe, reduction != "none", *settings)
    refuse_bad_labels()
    return reduced(loss, labels, ignore_index, reduction, num_items_in_batch)


def _outputs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    scale: Tensor | None,
    wanted: list[bool],
    *_: Any,
) -> list[Tensor]:
    wide = torch.promote_types(hidden.dtype, torch.float32)
    return [
        hidden.new_zeros(labels.shape, dtype=wide),
        hidden.new_zeros(hidden.shape if wanted[0] else 0, dtype=wide),
        hidden.new_empty(weight.shape if wanted[1] else 0, dtype=wide),  # the first chunk overwrites it
        hidden.new_zeros(weight.shape[0] if wanted[2] else 0, dtype=wide),
    ]


@opaque(_outputs)
def sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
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

    If it defers the weight's gradient, the two factors of that follow, to be multiplied as `first.T @ second`.
    """
    labelled, (classes, width) = (labels != ignore_index).nonzero()[:, 0], weight.shape
    most = max(1, min(CHUNK_ROWS, CHUNK_BYTES[backend] // (classes * hidden.element_size())))
    # The fp32 gradient is as large as 2H rows of logits. Where all rows fit in that room, one later matmul gives the
    # gradient in its final dtype and scale, which saves three passes over it.
    defer = may_defer and wanted[1] and 0 < len(labelled) <= most + 2 * width
    wanted = [wanted[0], wanted[1] and not defer, wanted[2]]
    losses, dhidden, dweight, dbias = _outputs(hidden, weight, bias, labels, scale, wanted)
    if len(labelled) == 0:
        return [losses, dhidden, dweight.zero_(), dbias]
    to_gradient = kernels.cross_entropy.to_gradient if backend == "triton" else cross_entropy_to_gradient
    weight, chunks = weight.to(hidden.dtype), labelled.tensor_split(1 if defer else cdiv(len(labelled), most))
    # Rows start on 128-byte lines whatever the vocabulary, which the fast matmuls need.
    buffer = hidden.new_empty(len(chunks[0]), cdiv(classes, 64) * 64)
    for index, rows in enumerate(chunks):
        inputs, logits = hidden.index_select(0, rows), buffer[: len(rows), :classes]
        if bias is None:
            torch.mm(inputs, weight.T, out=logits)
        else:
            torch.addmm(bias.to(hidden.dtype), inputs, weight.T, out=logits)
        row_scale = None if scale is None else scale[rows]
        losses[rows] = to_gradient(logits, labels[rows], row_scale, smoothing, softcap, z_loss)
        if wanted[0]:
            dhidden.index_copy_(0, rows, _add_product(dhidden.new_empty(inputs.shape), logits, weight, keep=False))
        if wanted[1]:
            _add_product(dweight, logits.T, inputs, keep=index > 0)
        if wanted[2]:
            dbias += logits.sum(0, dtype=dbias.dtype)
    return [losses, dhidden, dweight, dbias, *((logits, inputs) if defer else ())]


def _add_product(total: Tensor, a: Tensor, b: Tensor, keep: bool) -> Tensor:
    """`total += a @ b`, or `total = a @ b`, without rounding the product to the dtype of its factors."""
    if a.is_cuda and a.dtype != total.dtype == torch.float32:
        return torch.addmm(total, a, b, out_dtype=total.dtype, beta=int(keep), out=total)
    return torch.addmm(total, a.to(total.dtype), b.to(total.dtype), beta=int(keep), out=total)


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
        losses, *gradients = sweep(hidden, weight, bias, labels, scale, early, may_defer, backend, *settings)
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
                hidden, weight, bias, labels, dloss / largest * LIFT, ctx.wanted, False, ctx.backend, *ctx.settings
            )
            dloss = largest
        factor, scaled = dloss / LIFT, kernels.cross_entropy.scaled if ctx.backend == "triton" else _scaled
        results = zip(saved[:3], ctx.dtypes, ctx.wanted, strict=True)
        dhidden, dweight, dbias = (scaled(x, factor, dtype) if wanted else None for x, dtype, wanted in results)
        if len(saved) > 3:
            dlogits, inputs = saved[3], scaled(saved[4], factor, saved[4].dtype)
            total = inputs.new_empty(dlogits.shape[1], inputs.shape[1], dtype=ctx.dtypes[1])
            dweight = _add_product(total, dlogits.T, inputs, keep=False)
        return dhidden, dweight, dbias, None, None, None, None, None


def _scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return (x * factor).where(x != 0, 0).to(dtype)


def _chunked(
    backend: str, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, summed: bool, *settings: Any
) -> Tensor:
    if hidden.is_meta or any(type(t) not in (Tensor, torch.nn.Parameter) for t in (hidden, weight)):
        return reference.linear_cross_entropy(hidden, weight, bias, labels, summed, *settings)
    wanted = [t is not None and t.requires_grad and torch.is_grad_enabled() for t in (hidden, weight, bias)]
    return _LinearCrossEntropy.apply(hidden, weight, bias, labels, summed, wanted, backend, settings)


define("linear_cross_entropy", lambda *args: _chunked("triton", *args), TRAITS, lambda *args: _chunked("torch", *args))
