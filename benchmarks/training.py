"""Training steps in a plain loop: at one shape, over growing lengths, and at the longest length that fits."""

import gc
import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks import arms, harness, turns
from liger_patch.optim import AdamW

Workload = dict[str, Any]


def batch_for(workload: Workload, vocabulary: int) -> tuple[dict[str, Tensor], int]:
    """The batch, and how many of its tokens are real."""
    lengths = torch.tensor(workload.get("lengths") or [workload["length"]] * workload["batch"])
    position = torch.arange(int(lengths.max())).expand(len(lengths), -1)
    tokens = torch.randint(10, vocabulary, position.shape, generator=torch.Generator().manual_seed(0))
    real = position < lengths[:, None]
    prompt = position < (workload.get("prompt_share", 0) * lengths[:, None]).long()
    batch = {"input_ids": tokens * real, "labels": tokens.masked_fill(prompt | ~real, -100)}
    if workload.get("layout") == "padded":
        batch["attention_mask"] = real.long()
    if workload.get("layout") == "packed":
        batch = {name: values[real][None] for name, values in (batch | {"position_ids": position}).items()}
    return {name: values.cuda() for name, values in batch.items()}, int(lengths.sum())


def uses_our_optimizer(workload: Workload, arm: str) -> bool:
    return arm in ("ours", "fp8") and workload.get("our_optimizer", False)


def stepper(model: Any, workload: Workload, arm: str) -> Callable[[dict[str, Tensor]], tuple[float, float]]:
    """A function that trains on a batch, and returns the seconds and the loss."""
    loss_of = arms.loss_function(model.train(), arm)
    kind = AdamW if uses_our_optimizer(workload, arm) else torch.optim.AdamW
    optimizer = kind([each for each in model.parameters() if each.requires_grad], lr=1e-5, fused=True)

    def step(batch: dict[str, Tensor]) -> tuple[float, float]:
        optimizer.zero_grad()
        torch.cuda.synchronize()
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(**batch)
        loss.backward()
        optimizer.step()
        torch.cuda.synchronize()
        return time.perf_counter() - start, loss.item()

    return step


def first_seconds(workload: Workload, arm: str) -> float:
    model = arms.build(workload, arm)
    return stepper(model, workload, arm)(batch_for(workload, model.config.vocab_size)[0])[0]


def measure(workload: Workload, arm: str, warm_up: int = 5, steps: int = 7) -> dict[str, Any]:
    model = arms.build(workload, arm)
    step = stepper(model, workload, arm)
    batch, tokens = batch_for(workload, model.config.get_text_config().vocab_size)
    trace, norms = [], []
    for index in range(warm_up + steps):
        if index == warm_up:
            turns.take()
            torch.cuda.reset_peak_memory_stats()
        trace.append(step(batch))
        if index in (0, warm_up - 1):  # LoRA's first matrices get no gradient until the second ones have moved
            norms.append(torch.stack([p.grad.norm(dtype=torch.float32) for p in model.parameters() if p.requires_grad]))
    milliseconds = harness.percentiles([1e3 * seconds for seconds, _ in trace[warm_up:]])
    return {
        "ms": milliseconds,
        "tokens_per_s": round(1e3 * tokens / milliseconds[1]),
        "peak_gib": harness.peak_gib(),
        "first_loss": trace[0][1],
        # Ours keeps the small updates that torch's bf16 AdamW drops, so that loss is not one to compare.
        "last_loss_with_our_optimizer" if uses_our_optimizer(workload, arm) else "last_loss": trace[-1][1],
        "first_gradient_norm": norms[0].norm().item(),
        "dead_gradients": int((~(norms[1] > 0)).sum()),
    }


def over_lengths(workload: Workload, arm: str) -> dict[str, Any]:
    """Up to the first length that does not fit. The compiled arms compile afresh for each, as that is their fastest."""
    results = {}
    for length in workload["swept"]:
        try:
            results[str(length)] = measure(workload | {"length": length}, arm, warm_up=2, steps=3)
        except torch.OutOfMemoryError:
            break
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    return {"by_length": results, "first_loss": next(iter(results.values()))["first_loss"]}


def longest(workload: Workload, arm: str) -> dict[str, Any]:
    """The longest multiple of a stride on which a whole step runs, up to the model's context."""
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"  # so that fragments decide nothing
    model, stride = arms.build(workload, arm), workload["stride"]
    step, limit = stepper(model, workload, arm), model.config.max_position_embeddings

    def attempt(length: int) -> dict[str, Any] | None:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        try:
            seconds, loss = step(batch_for(workload | {"length": length}, model.config.vocab_size)[0])
        except RuntimeError as error:
            if "out of memory" not in str(error):  # torch.compile wraps the error in one of its own
                raise
            return None
        return {"length": length, "seconds": round(seconds, 1), "peak_gib": harness.peak_gib(), "loss": loss}

    # Twice, since a step that compiles may take more memory.
    first, _, half, best = (attempt(length) for length in (stride // 2, stride) * 2)
    if first is None or half is None or best is None:
        raise RuntimeError(f"not even {stride} tokens fit")
    # A long step takes a minute and a failure far less, so the search starts just past where two short steps point.
    spare = torch.cuda.mem_get_info()[1] / 2**30 - best["peak_gib"]
    length = min(limit, stride * (2 + int(spare / max(2 * (best["peak_gib"] - half["peak_gib"]), 1e-3))))
    too_long = limit + stride
    while best["length"] + stride < too_long:
        if result := attempt(length):
            best, length = result, length + stride
        else:
            too_long, length = length, length - stride
    return best | {"at_context_limit": best["length"] == limit, "first_loss": first["loss"]}
