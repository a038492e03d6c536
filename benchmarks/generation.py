"""Greedy `generate()` calls, timed whole."""

import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import arms, harness

Workload = dict[str, Any]
PEAK_BYTES_PER_S = {"NVIDIA H100 80GB HBM3": 3.35e12}  # from the data sheet


def caller(model: Any, workload: Workload, arm: str) -> Callable[[], float]:
    """A function that generates, and returns the seconds."""
    shape, steps = (workload["batch"], workload["prompt"]), workload["new_tokens"]
    prompt = torch.randint(10, model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0)).cuda()
    options = {"max_new_tokens": steps, "min_new_tokens": steps, "do_sample": False, "pad_token_id": 0}
    options["cache_implementation"] = "static" if arm == "static" else None

    def call() -> float:
        start = time.perf_counter()
        model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), **options).cpu()
        return time.perf_counter() - start

    return call


def first_seconds(workload: Workload, arm: str) -> float:
    return caller(arms.build(workload, arm), workload, arm)()


def measure(workload: Workload, arm: str) -> dict[str, Any]:
    model = arms.build(workload, arm)
    call = caller(model, workload, arm)
    call()
    seconds: list[float] = []
    while len(seconds) < 5 and sum(seconds) < 3:
        seconds.append(call())
    milliseconds = harness.percentiles([1e3 * each / workload["new_tokens"] for each in seconds])
    rate, peak = 1e3 * bytes_per_step(model, workload) / milliseconds[1], harness.peak_gib()
    limit = PEAK_BYTES_PER_S.get(torch.cuda.get_device_name())
    with torch.no_grad():
        tokens = torch.arange(10, 522, device="cuda")[None]
        loss = model(tokens, labels=tokens).loss.item()
    return {
        "ms": milliseconds,
        "tokens_per_s": round(1e3 * workload["batch"] / milliseconds[1]),
        "gb_per_s": round(rate / 1e9),
        "share_of_bandwidth": limit and round(rate / limit, 3),
        "peak_gib": peak,
        "first_loss": loss,
    }


def bytes_per_step(model: Any, workload: Workload) -> float:
    """What the average step must read: every weight but an untied embedding, and the keys and values that it sees.

    A recurrent state is not counted.
    """
    config, length = model.config, workload["prompt"] + workload["new_tokens"] / 2
    weights = sum(each.nbytes for each in model.parameters())
    weights -= 0 if config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
    kinds = getattr(config, "layer_types", None) or ["full"] * config.num_hidden_layers
    seen = sum(min(length, config.sliding_window) if "sliding" in kind else length * ("full" in kind) for kind in kinds)
    return weights + workload["batch"] * seen * 2 * config.num_key_value_heads * config.head_dim * model.dtype.itemsize
