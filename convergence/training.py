"""One training run, and how far two of them ended up apart."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import peft
import torch
import torch.nn.functional as F
from torch import Tensor

from convergence import data, models
from convergence.routing import Routing
from convergence.table import ALPHA, HYBRID, METHODS, RANK, Method, Row, Scale, calming_for, config_for
from liger_patch import patch, report
from liger_patch.engine.call import LayerCall
from liger_patch.hf.families import FAMILIES

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass
class Trace:
    losses: Tensor  # [steps]
    gradient_norms: Tensor  # [steps, parameters]
    first_gradients: list[Tensor]
    held_out_before: float
    held_out: float
    held_out_tokens: Tensor  # each token's loss, from `outputs.logits`
    fallbacks: list[str]  # where a patched model did not run what the row is there to test
    graphed: bool  # whether CUDA graphs replayed any of its steps
    routing: Routing


def train(row: Row, precision: str, patched: bool, scale: Scale, truth: Trace | None = None) -> Trace:
    """The model computes in `precision`; the optimizer keeps fp32 weights, so that rounding loses no update.

    Tokens go to the experts that they went to in `truth`.
    """
    method, routing = METHODS[row.method], Routing(truth.routing if truth else None)
    model = _build(row.family, method, scale)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    masters = [parameter.detach().clone() for parameter in parameters]
    for name, parameter in model.named_parameters():
        if "lora_" not in name and parameter.is_floating_point():  # PEFT keeps its adapters in fp32
            parameter.data = parameter.data.to(DTYPES[precision])
    initial = copy.deepcopy(model) if method.preference else None
    graphs = method.cuda_graphs and not (truth and truth.routing.passes[0].choices)  # which would not be replayed
    if patched:
        patch(model, strict=True, cuda_graphs=graphs)
    optimizer = torch.optim.AdamW(masters, scale.learning_rate * (scale.lora_speedup if method.lora else 1), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(10 * (n + 1), scale.steps - n) / scale.steps)

    (steps, held_out), generator = _batches(row.layout, scale), torch.Generator().manual_seed(0)
    *steps, held_out = (models.with_images(model.config, x, generator, DTYPES[precision]) for x in (*steps, held_out))
    if (row.family, row.layout, patched) == (HYBRID, "packed", False):
        *steps, held_out = map(data.unpacked, (*steps, held_out))
    layers = sum(hasattr(module, "_liger_lora") for module in model.modules())
    before, _ = _evaluate(model, held_out, routing)
    losses, norms, first, fallbacks = [], [], None, []
    model.train()
    with _fused_passes() as fused:
        for batch in steps:
            with routing.forward(batch):
                output = model(**batch, use_cache=False)
                loss = output.loss if initial is None else output.loss + _preference(output, initial, batch)
            del output
            with routing.backward():
                loss.backward()  # a reentrant checkpoint refuses `autograd.grad`
            gradients = [
                torch.zeros_like(m) if p.grad is None else p.grad.float()
                for p, m in zip(parameters, masters, strict=True)
            ]
            if patched and first is None:  # later steps may be replays, which Python does not see
                fallbacks = _fallbacks(model, row, layers, fused)
            first = first or gradients
            losses.append(loss.detach())
            norms.append(torch.stack(torch._foreach_norm(gradients)))
            for parameter, master, gradient in zip(parameters, masters, gradients, strict=True):
                parameter.grad, master.grad = None, gradient
            optimizer.step()
            schedule.step()
            with torch.no_grad():
                torch._foreach_copy_(parameters, masters)
    unseen = patched and len(fused) < len(steps) * layers
    graphed = unseen and graphs and scale.device == "cuda"
    if unseen and not graphed:
        fallbacks.append("the fused layer did not run in every step")
    after = _evaluate(model, held_out, routing)
    return Trace(torch.stack(losses), torch.stack(norms), first or [], before, *after, fallbacks, graphed, routing)


def _build(family: str, method: Method, scale: Scale) -> Any:
    torch.manual_seed(0)
    with torch.device(scale.device):
        model = models.build(config_for(family, scale))
    for name, parameter in model.named_parameters():
        if "mm_input_projection" in name or name.endswith(("attn_gate", "mlp_gate")):
            torch.nn.init.normal_(parameter, std=0.3)  # these start at zero, which would shut the images out
        # As drawn, most states are gone after one token. With experts too, lasting ones make a small model chaotic.
        if name.endswith("A_log") and family == HYBRID:
            torch.nn.init.uniform_(parameter, -4, 0)
    calming_for(family, scale).initialise(model)
    if method.reentrant is not None:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": method.reentrant})
    if method.quantised:
        _quantise(model)
    if method.lora:
        adapters = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, adapters).to(scale.device)
        for name, parameter in model.named_parameters():
            # Adapters alone would learn little from a random start, so all but the adapted linears trains.
            parameter.requires_grad_("base_layer" not in name)
            if "lora_B" in name:  # PEFT's zeros would give A no gradient at the first step
                torch.nn.init.normal_(parameter, std=0.02)
    return model


def _quantise(model: Any) -> None:
    """The layers' linears, to NF4 with nested scales."""
    import bitsandbytes

    for name, linear in list(model.get_decoder().named_modules()):
        if isinstance(linear, torch.nn.Linear):
            new = bitsandbytes.nn.Linear4bit(linear.in_features, linear.out_features, False, quant_type="nf4")
            new.weight.data, new.support_avx512bf16_for_cpu = linear.weight.data.cpu(), False  # or it would repack
            model.get_decoder().set_submodule(name, new.to(linear.weight.device))
    model.is_loaded_in_4bit = True


def _preference(output: Any, initial: Any, batch: dict[str, Tensor]) -> Tensor:
    """DPO's loss against the `initial` model, which is stock in every arm."""

    def likelihoods(logits: Tensor) -> Tensor:
        return -F.cross_entropy(logits[:, :-1].float().mT, batch["labels"][:, 1:], reduction="none").sum(1)

    with torch.no_grad():
        before = likelihoods(initial(**batch, use_cache=False).logits)
    chosen, rejected = (likelihoods(output.logits) - before).chunk(2)
    return -F.logsigmoid((chosen - rejected) / batch["labels"].shape[1]).mean()


@contextlib.contextmanager
def _fused_passes() -> Iterator[list[tuple[bool, bool]]]:
    """For each backward pass of a fused layer: whether all its linears had adapters, and whether it recomputed."""
    seen, backward = [], LayerCall.backward

    def watched(call: LayerCall, *rest: Any) -> Any:
        linears = sum(len(group.linears) for step in call.layer.steps for group in step.block.groups)
        seen.append((len(call.layer.adapters) == linears, call.recompute))
        return backward(call, *rest)

    with mock.patch.object(LayerCall, "backward", watched):
        yield seen


def _fallbacks(model: Any, row: Row, layers: int, fused: list[tuple[bool, bool]]) -> list[str]:
    """From what the model reports, and from what its first step did, as a call can still refuse what was patched."""
    method, steps = METHODS[row.method], FAMILIES[row.family].of(model.config).steps
    main = "attention" if isinstance(steps, str) else "layer"
    entries = [report(model)[part] for part in (main, "loss", *["lora"] * method.lora)]
    entries += [report(model)["shared_prefix"]] if method.preference else []
    found = [f"{e.part} is not fused: {'; '.join(e.notes)}" for e in entries if e.implementation != "triton"]
    expected = [(method.lora, method.reentrant is not None)] * layers
    if fused != expected:
        found.append(f"the fused layers ran as (adapted, recomputed) = {fused}; expected {expected}")
    return found


def distances(trace: Trace, truth: Trace) -> dict[str, float]:
    def rms(values: Tensor) -> float:
        return values.square().mean().sqrt().item()

    # Some parameters get no gradient but rounding's: a key's bias in a vision tower, or what is behind a closed gate.
    live = truth.gradient_norms.amin(0) > 1e-6 * truth.gradient_norms.max()
    pairs = itertools.compress(zip(trace.first_gradients, truth.first_gradients, strict=True), live.tolist())
    routed = {"choices": trace.routing.regret()} if truth.routing.passes[0].choices else {}
    return routed | {
        "loss_curve": rms(trace.losses - truth.losses),
        "gradient_norms": rms((trace.gradient_norms / truth.gradient_norms)[:, live].log()),
        "first_gradients": rms(torch.stack([(ours - true).norm() / true.norm() for ours, true in pairs])),
        "held_out_loss": abs(trace.held_out - truth.held_out),
        "held_out_tokens": rms(trace.held_out_tokens - truth.held_out_tokens),
    }


_batches = functools.cache(data.batches)


@torch.no_grad()
def _evaluate(model: Any, batch: dict[str, Tensor], routing: Routing) -> tuple[float, Tensor]:
    with routing.forward(batch):
        output = model.eval()(**batch, use_cache=False)
    targets = batch["labels"][:, 1:]
    counted = targets != -100
    return output.loss.item(), F.cross_entropy(
        output.logits[:, :-1][counted].float(), targets[counted], reduction="none"
    )
