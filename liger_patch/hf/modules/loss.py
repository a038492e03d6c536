"""transformers' causal language-model loss, on lazy logits or on ordinary ones."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from liger_patch import ops
from liger_patch.engine.batch import upload
from liger_patch.engine.memory.saving import with_room
from liger_patch.hf.modules.lazy_logits import LazyLogits, Steps, mark_as_fused
from liger_patch.hf.plan.call import KEYWORD
from liger_patch.hf.plan.decisions import Plan
from liger_patch.hf.plan.loss import LOGITS_FORMED
from liger_patch.ops.internal import linear_cross_entropy_of_rows, with_token_scaling

RESULTS = ("token_accuracy", "predicted_tokens")


@dataclass
class Request:
    """What a call asks for by Liger-Kernel's keywords. The loss leaves its further `results` here."""

    skip_logits: bool | None = None  # None leaves the logits lazy
    return_token_accuracy: bool = False
    return_predicted_tokens: bool = False
    use_token_scaling: bool = False
    as_tuple: bool = False
    results: dict[str, Tensor] | None = None  # until our loss has run

    @property
    def wanted(self) -> list[str]:
        return [name for name in RESULTS if getattr(self, f"return_{name}")]

    @property
    def forms_logits(self) -> bool:
        return self.skip_logits is not None and not self.skip_logits


def causal_lm_loss(
    plan: Plan,
    request: Request | None,
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **rest: Any,
) -> Tensor:
    inputs = rest[KEYWORD].inputs if KEYWORD in rest else None
    targets = inputs.given["targets"] if inputs else targets_of(labels, shift_labels, ignore_index)
    targets = targets.flatten().to(logits.device)
    settings: dict[str, Any] = {"ignore_index": ignore_index, "num_items_in_batch": num_items_in_batch}
    if isinstance(logits, LazyLogits):
        pending = logits.pending
        pending.final = True
        if pending.values is None and (understood := _divisor_and_softcap(pending.steps)):
            (divisor, softcap), hidden, bias = understood, pending.hidden.flatten(0, -2), pending.bias
            if divisor != 1:
                hidden, bias = hidden / divisor, None if bias is None else bias / divisor
            settings |= {"bias": bias, "softcap": softcap}
            rows = None if request and request.use_token_scaling else _labelled_rows(inputs, pending.weight)
            op = ops.linear_cross_entropy if rows is None else functools.partial(linear_cross_entropy_of_rows, rows)
            op = functools.partial(op, hidden, pending.weight)
            return mark_as_fused(with_room(_as_requested, op, targets, settings, request))
        plan.decide("head", LOGITS_FORMED)
        logits = logits.clone()
    return _as_requested(functools.partial(ops.cross_entropy, logits.flatten(0, -2)), targets, settings, request)


def _as_requested(op: Callable[..., Any], targets: Tensor, settings: dict[str, Any], request: Request | None) -> Tensor:
    if request is None:
        return op(targets, **settings).float()
    options: dict[str, Any] = settings | {f"return_{name}": True for name in request.wanted}
    result = with_token_scaling(op, targets, **options) if request.use_token_scaling else op(targets, **options)
    loss, *results = result if request.wanted else (result,)
    request.results = dict(zip(request.wanted, results, strict=True))
    return loss.float()


def targets_of(labels: Tensor, shift_labels: Tensor | None, ignore_index: int) -> Tensor:
    """The token that each position is to predict."""
    return F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels


def _labelled_rows(inputs: Any, weight: Tensor) -> Tensor | None:
    """None where the op has to look for itself, which includes a label that it will refuse."""
    if inputs is None or (targets := inputs.values("targets")) is None or targets.dtype.kind != "i":
        return None
    rows = np.flatnonzero(inputs.labelled())
    labels = targets.ravel()[rows]
    return upload(rows, weight.device) if len(rows) and 0 <= labels.min() <= labels.max() < len(weight) else None


def _divisor_and_softcap(steps: Steps) -> tuple[float, float | None] | None:
    match [step for step in steps if step != ("float",)]:
        case []:
            return 1, None
        case [("div", divisor)] if divisor >= 1:  # a smaller one could overflow the hidden states
            return divisor, None
        case [("div", cap), ("tanh",), ("mul", again)] if cap == again and cap > 0:
            return 1, float(cap)
    return None
