"""One training run, and how far two of them ended up apart."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM

from convergence import data
from convergence.table import Scale, config_for
from liger_patch import patch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass
class Trace:
    losses: Tensor  # [steps]
    gradient_norms: Tensor  # [steps, parameters]
    first_gradients: list[Tensor]
    held_out_before: float
    held_out: float
    held_out_tokens: Tensor  # each token's loss, from `outputs.logits`


def train(family: str, layout: str, precision: str, patched: bool, scale: Scale) -> Trace:
    """The model computes in `precision`; the optimizer keeps fp32 weights, so that rounding loses no update."""
    torch.manual_seed(0)
    with torch.device(scale.device):
        model = AutoModelForCausalLM.from_config(config_for(family, scale), attn_implementation="eager")
    parameters = list(model.parameters())
    masters = [parameter.detach().clone() for parameter in parameters]
    for parameter in parameters:
        parameter.data = parameter.data.to(DTYPES[precision])
    if patched:
        patch(model, strict=True)
    optimizer = torch.optim.AdamW(masters, scale.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(10 * (n + 1), scale.steps - n) / scale.steps)

    steps, held_out = _batches(layout, scale)
    before, _ = _evaluate(model, held_out)
    losses, norms, first = [], [], None
    for batch in steps:
        loss = model(**batch, use_cache=False).loss
        gradients = [gradient.float() for gradient in torch.autograd.grad(loss, parameters)]
        first = first or gradients
        losses.append(loss.detach())
        norms.append(torch.stack(torch._foreach_norm(gradients)))
        for master, gradient in zip(masters, gradients, strict=True):
            master.grad = gradient
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            torch._foreach_copy_(parameters, masters)
    return Trace(torch.stack(losses), torch.stack(norms), first or [], before, *_evaluate(model, held_out))


def distances(trace: Trace, truth: Trace) -> dict[str, float]:
    def rms(values: Tensor) -> float:
        return values.square().mean().sqrt().item()

    pairs = zip(trace.first_gradients, truth.first_gradients, strict=True)
    return {
        "loss_curve": rms(trace.losses - truth.losses),
        "gradient_norms": rms((trace.gradient_norms / truth.gradient_norms).log()),
        "first_gradients": rms(torch.stack([(ours - true).norm() / true.norm() for ours, true in pairs])),
        "held_out_loss": abs(trace.held_out - truth.held_out),
        "held_out_tokens": rms(trace.held_out_tokens - truth.held_out_tokens),
    }


_batches = functools.cache(data.batches)


@torch.no_grad()
def _evaluate(model: Any, batch: dict[str, Tensor]) -> tuple[float, Tensor]:
    output, targets = model(**batch, use_cache=False), batch["labels"][:, 1:]
    counted = targets != -100
    return output.loss.item(), F.cross_entropy(
        output.logits[:, :-1][counted].float(), targets[counted], reduction="none"
    )
