"""Train with and without `fp8=True` from one seed, and fail unless the held-out losses end within 1% of each other.

On a CPU the layers run as their references in plain torch, which round as the kernels do.
"""

import argparse
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from convergence import data, models, table
from liger_patch import patch, registry
from liger_patch.engine.linear import fp8_product
from liger_patch.reference import fp8

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOUND = 0.01  # of bf16's held-out loss
LEAST_FALL = 2 * BOUND  # or a run that learnt nothing would pass


class Job(NamedTuple):
    scale: table.Scale
    pretrained: bool = False
    lora: bool = False


def jobs(device: str) -> dict[str, Job]:
    small = table.Scale("cpu", 60, 8, 64, 512, 64, 4, 16, 8, 3e-3) if device == "cpu" else table.GPU
    sizes: dict[str, Any] = {"steps": 8, "batch": 2, "length": 128} if device == "cpu" else {"steps": 40}
    return {
        "random": Job(small),
        "pretrained": Job(dataclasses.replace(small, learning_rate=1e-4, **sizes), True),
        "pretrained-lora": Job(dataclasses.replace(small, learning_rate=1e-3, **sizes), True, True),
    }


class Result(NamedTuple):
    before: float
    after: float
    products: int  # in FP8


def train(job: Job, in_fp8: bool, faulty: bool = False) -> Result:
    """The weights are in fp32, under bf16 autocast. The held-out loss is computed as the training was."""
    scale, model = job.scale, patch(_build(job), strict=True, fp8=in_fp8)
    ids = AutoTokenizer.from_pretrained(PRETRAINED).encode(data.whole_text(), verbose=False) if job.pretrained else None
    steps, held_out = data.batches("dense", scale, ids)
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], scale.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(10 * (n + 1), scale.steps - n) / scale.steps)

    def loss(batch: dict[str, Any]) -> Any:
        with torch.autocast(scale.device, torch.bfloat16):
            return model(**batch, use_cache=False).loss

    on_cpu = scale.device == "cpu"
    with registry.references_only() if on_cpu else contextlib.nullcontext(), _watched(on_cpu, faulty) as products:
        before = torch.no_grad()(loss)(held_out).item()
        for batch in steps:
            loss(batch).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        return Result(before, torch.no_grad()(loss)(held_out).item(), len(products))


def _build(job: Job) -> Any:
    torch.manual_seed(0)
    if job.pretrained:
        model = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    else:
        model = models.build(table.config_for("llama", job.scale))
    if job.lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    return model.to(job.scale.device).train()


@contextlib.contextmanager
def _watched(on_cpu: bool, faulty: bool) -> Iterator[list[None]]:
    """Counts the products in FP8. The planted fault gives each token the scale of the one before it."""
    owner: Any = fp8 if on_cpu else fp8_product
    seen: list[None] = []
    product = owner.product

    def watched(a: Any, *rest: Any, **options: Any) -> Any:
        seen.append(None)
        return product((a[0], a[1].roll(1, 0)) if faulty else a, *rest, **options)

    with mock.patch.object(owner, "product", watched):
        yield seen


def problems(name: str, job: Job) -> list[str]:
    plain, ours, faulty = train(job, False), train(job, True), train(job, True, faulty=True)
    gap, faulty_gap = (each.after / plain.after - 1 for each in (ours, faulty))
    print(f"{name:<16}bf16 {plain.before:.4f} -> {plain.after:.4f}, FP8 {ours.before:.4f} -> {ours.after:.4f} "
          f"({gap:+.2%}), with the fault {faulty.after:.4f} ({faulty_gap:+.2%})", flush=True)  # fmt: skip
    conditions = {
        "FP8 did not run in its own arm alone": ours.products and not plain.products,
        "the loss did not fall": plain.after < (1 - LEAST_FALL) * plain.before,
        f"the held-out loss is {gap:+.2%} from bf16's": abs(gap) <= BOUND,
        "the planted fault went unnoticed": not abs(faulty_gap) <= BOUND,
    }
    return [f"{name}: {problem}" for problem, met in conditions.items() if not met]


def main() -> None:
    known = jobs("cuda" if torch.cuda.is_available() else "cpu")
    parser = argparse.ArgumentParser(prog="python -m convergence.fp8", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=known, default=["random"], help=f"two download {PRETRAINED}")
    if found := [each for name in parser.parse_args().jobs for each in problems(name, known[name])]:
        raise SystemExit("\n".join(found))


if __name__ == "__main__":
    main()
