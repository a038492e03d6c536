"""What preference and RL losses need of the head, a chunk of rows at a time."""

from typing import Any

import torch
from torch import Tensor

from liger_patch import kernels, reference
from liger_patch.kernels.launcher import opaque
from liger_patch.ops import _checks as check
from liger_patch.ops import _head_chunks as head
from liger_patch.ops._cross_entropy import screened
from liger_patch.ops._dispatch import define, first_order_only, present, select
from liger_patch.reference.loss import PerToken, logprobs_to_gradient

Settings = tuple[int, float, float | None, bool, bool]  # ignore_index, temperature, softcap, entropy, argmax


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    return_argmax: bool = False,
) -> Any:
    """The fp32 log-probability of each of `labels` `[...]` under the logits `linear(hidden, weight, bias)`.

    The logits become `softcap * tanh(logits / softcap)`, and are then divided by `temperature`. With `return_entropy`
    or `return_argmax` the result is a tuple: the log-probabilities, then what was asked for, in that order. Where a
    label is `ignore_index`, the log-probability and the entropy are 0 and the arg-max is -1.
    """
    op = "token_logprobs"
    hidden = head.checked_input(op, hidden, weight, bias, labels)
    if weight.shape[0] == 0:
        raise ValueError(f"{op}: weight has shape {list(weight.shape)}; expected at least one class")
    check.integer(op, "ignore_index", ignore_index, *check.INT64_RANGE)
    temperature = check.positive(op, "temperature", temperature)
    softcap = check.optional_positive(op, "softcap", softcap)
    entropy, argmax = bool(return_entropy), bool(return_argmax)
    traits = present(temperature=temperature != 1, softcap=softcap, entropy=entropy, argmax=argmax)
    run = select(op, traits, hidden=hidden, weight=weight, bias=bias, labels=labels)
    safe, refuse_bad_labels = screened(op, labels, weight.shape[0], ignore_index)
    results = run(hidden, weight, bias, safe, ignore_index, temperature, softcap, entropy, argmax)
    refuse_bad_labels()
    results = tuple(x.view(labels.shape) for x in results if x is not None)
    return results if entropy or argmax else results[0]


def _results(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, *_: Any) -> list[Tensor]:
    wide = torch.promote_types(hidden.dtype, torch.float32)
    return [*(hidden.new_zeros(labels.shape, dtype=wide) for _ in range(2)), labels.new_full(labels.shape, -1)]


@opaque(_results)
def forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    backend: str,
    ignore_index: int,
    temperature: float,
    softcap: float | None,
    entropy: bool,
    argmax: bool,
) -> list[Tensor]:
    """Log-probabilities, entropy and arg-max. What is not asked for keeps the values of an ignored row."""
    results = _results(hidden, weight, bias, labels)
    to_gradient = kernels.logprobs.to_gradient if backend == "triton" else head.in_slices(logprobs_to_gradient)
    # The same chunks with and without gradients, so that a policy and its frozen copy round their logits alike.
    if chunks := head.chunks_of(head.labelled_rows(labels, ignore_index), hidden, weight, False, backend):
        for rows, _, logits in head.logits_of(chunks, hidden, weight.to(hidden.dtype), bias):
            parts = to_gradient(logits, labels[rows], None, None, temperature, softcap, entropy, argmax)
            for whole, part in zip(results, parts, strict=True):
                if part is not None:
                    whole.index_copy_(0, rows, part)
    return results


def _gradients(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, wanted: list[bool], upstream: Tensor, *_: Any
) -> list[Tensor]:
    return [*head.new_gradients(hidden, weight, wanted), upstream.new_empty(())]


@opaque(_gradients)
def backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    wanted: list[bool],
    upstream: Tensor,
    backend: str,
    ignore_index: int,
    temperature: float,
    softcap: float | None,
) -> list[Tensor]:
    """The `wanted` gradients for hidden, weight and bias, in fp32, and then a factor that they all still lack.

    `upstream` has a row for the log-probabilities, and may have one for the entropy. The softmax's sums are formed
    again with the logits: chunks of another size may round those differently, and saved sums would not fit them.
    """
    upstream, factor = head.lifted(upstream, labels, ignore_index)
    gradients, factor = head.new_gradients(hidden, weight, wanted), factor / temperature
    if not (chunks := head.chunks_of(head.labelled_rows(labels, ignore_index), hidden, weight, wanted[1], backend)):
        return [*(x.zero_() for x in gradients), factor]
    to_gradient = kernels.logprobs.to_gradient if backend == "triton" else head.in_slices(logprobs_to_gradient)
    weight = weight.to(hidden.dtype)
    for index, (rows, inputs, logits) in enumerate(head.logits_of(chunks, hidden, weight, bias)):
        bonus = upstream[1][rows] if len(upstream) > 1 else None
        to_gradient(logits, labels[rows], upstream[0][rows], bonus, temperature, softcap, bonus is not None, False)
        head.add_gradients(gradients, wanted, index == 0, rows, inputs, logits, weight, backend)
    return [*gradients, factor]


class _TokenLogprobs(torch.autograd.Function):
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
    ) -> tuple[Tensor, Tensor, Tensor]:
        logprobs, entropy, argmax = forward(hidden, weight, bias, labels, backend, *settings)
        ctx.save_for_backward(hidden, weight, bias, labels)
        ctx.mark_non_differentiable(argmax)
        ctx.dtypes, ctx.backend, ctx.settings = dtypes, backend, settings
        return logprobs, entropy, argmax

    @staticmethod
    def backward(ctx: Any, dlogprobs: Tensor, dentropy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("token_logprobs")
        hidden, weight, bias, labels = ctx.saved_tensors
        upstream = torch.stack((dlogprobs, dentropy) if ctx.settings[3] else (dlogprobs,))
        *gradients, factor = backward(
            hidden, weight, bias, labels, head.which_wanted(ctx.dtypes), upstream, ctx.backend, *ctx.settings[:3]
        )
        return *head.finished(gradients, factor, ctx.dtypes, ctx.backend), *[None] * 4


def _chunked(
    backend: str, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, *settings: Any
) -> PerToken:
    if not head.can_chunk(hidden, weight):
        return reference.token_logprobs(hidden, weight, bias, labels, *settings)
    dtypes = head.gradient_dtypes(hidden, weight, bias)
    logprobs, entropy, argmax = _TokenLogprobs.apply(hidden, weight, bias, labels, dtypes, backend, settings)
    return logprobs, entropy if settings[3] else None, argmax if settings[4] else None


TRAITS = ("temperature", "softcap", "entropy", "argmax")
define("token_logprobs", lambda *args: _chunked("triton", *args), TRAITS, lambda *args: _chunked("torch", *args))
