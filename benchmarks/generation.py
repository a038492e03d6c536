"""Greedy `generate()` calls, timed whole."""

import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import arms, harness, turns

Workload = dict[str, Any]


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
    turns.take()
    seconds: list[float] = []
    while len(seconds) < 5 and sum(seconds) < 3:
        seconds.append(call())
    milliseconds = harness.percentiles([1e3 * each / workload["new_tokens"] for each in seconds])
    rate, peak = 1e3 * bytes_per_step(model, workload) / milliseconds[1], harness.peak_gib()
    limit = harness.PEAK_BYTES_PER_S.get(torch.cuda.get_device_name())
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
    """What the average step must read: the weights that it uses, and the keys and values that it sees.

    Of an embedding it uses none, unless that is the head too, and of the experts one token's share. A recurrent state
    is not counted.
    """
    config, length, head = model.config, workload["prompt"] + workload["new_tokens"] / 2, model.lm_head.weight
    tables = [each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)]
    total = -sum(each.nbytes for each in tables if each is not head)
    for name, each in model.named_parameters():
        total += each.nbytes * (config.num_experts_per_tok / len(each) if ".experts." in name else 1)
    for attention in (layer.self_attn for layer in model.model.layers if hasattr(layer, "self_attn")):
        seen = min(length, getattr(attention, "sliding_window", None) or length)
        total += workload["batch"] * seen * 2 * config.num_key_value_heads * attention.head_dim * model.dtype.itemsize
    return total
