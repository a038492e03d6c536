"""Stock against patched where our kernels do not run: on a CPU, or on a GPU as if it had no Triton.

A step is a forward and a backward pass, and its memory is the peak above the weights. The arms take turns.
"""

import argparse
import copy
import functools
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from liger_patch import hardware, patch

# Hidden size, MLP width, heads, key heads, layers, vocabulary; then the batch's rows and length.
SHAPES = {
    "slice": (576, 1536, 9, 3, 4, 8192, 16, 128),  # SmolLM2-135M with a sixth or so of its layers and vocabulary
    "135m": (576, 1536, 9, 3, 30, 49152, 16, 128),
    "1b": (2048, 8192, 32, 8, 16, 128256, 4, 1024),
}
TRAINING = ("dense", "lightly padded", "half padded", "heavily padded", "packed")
CASES = (*TRAINING, "generate", "generate padded")
NEW_TOKENS = 12


def build(shape: str, family: str, dtype: torch.dtype, device: str) -> Any:
    hidden, wide, heads, kv_heads, layers, vocabulary = SHAPES[shape][:6]
    sizes = {"hidden_size": hidden, "intermediate_size": wide, "num_hidden_layers": layers, "vocab_size": vocabulary}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": hidden // heads}
    config = AutoConfig.for_model(family, **sizes, tie_word_embeddings=True, pad_token_id=0, eos_token_id=None)
    torch.manual_seed(0)
    with torch.device(device):  # SDPA would drop Gemma 2's softcap, and so compute something cheaper
        attention = "eager" if family == "gemma2" else "sdpa"
        return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)


def inputs_for(case: str, shape: str, device: str) -> dict[str, Any]:
    vocabulary, rows, length = SHAPES[shape][5:]
    tokens = torch.randint(10, vocabulary, (rows, length), generator=torch.Generator().manual_seed(0)).to(device)
    place, lengths = torch.arange(length, device=device), torch.full((rows, 1), length, device=device)
    if case == "packed":
        positions = (place % (length // 3)).expand(rows, -1)
        labels = tokens.masked_fill(positions == 0, -100)
        return {"input_ids": tokens, "labels": labels, "position_ids": positions, "use_cache": False}
    if case in ("half padded", "heavily padded"):
        lengths[1:] = length * 2 // 5 if case == "half padded" else length // 8
    elif "padded" in case:
        lengths[-1] -= 8
    real = place < lengths
    if case not in TRAINING:
        return {"input_ids": tokens[:4, -32:], "attention_mask": real[-4:].flip(1)[:, :32].long()}
    labels = tokens.masked_fill(~real, -100)
    return {"input_ids": tokens, "labels": labels, "attention_mask": real.long(), "use_cache": False}


def step(model: Any, inputs: dict[str, Any]) -> None:
    if "labels" in inputs:
        model.train()(**inputs).loss.backward()
        model.zero_grad()
    else:
        model.eval().generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
    if model.device.type == "cuda":
        torch.cuda.synchronize()


def peak_bytes(run: Callable[[], None], device: str) -> int:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events: Any = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]  # type: ignore[union-attr]
    return max(itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))


def compare(models: dict[str, Any], inputs: dict[str, Any], rounds: int, clock: Callable[[], float]) -> dict[str, Any]:
    runs = {arm: functools.partial(step, model, inputs) for arm, model in models.items()}
    peaks = {arm: peak_bytes(run, models[arm].device.type) for arm, run in runs.items()}  # also the warm-up
    seconds: dict[str, list[float]] = {arm: [] for arm in runs}
    for turn in range(rounds):
        for arm in sorted(runs, reverse=turn % 2 == 1):
            start = clock()
            runs[arm]()
            seconds[arm].append(clock() - start)
    return {arm: {"ms": 1e3 * statistics.median(seconds[arm]), "peak_mib": peaks[arm] / 2**20} for arm in runs}


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["135m", "1b"] if on_gpu else ["slice"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--family", choices=("llama", "qwen3", "gemma2"), default="llama")
    dtypes = ("float32", "bfloat16", "float16")
    parser.add_argument("--dtype", choices=dtypes, default="bfloat16" if on_gpu else "float32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="time one thread by its CPU time, on a busy machine")
    parser.add_argument("--out", type=Path, help="a JSON file for the figures")
    args = parser.parse_args()
    # What such a machine gets by default. The `torch` backend would rule out SDPA, as it is the references alone.
    os.environ["LIGER_PATCH_BACKEND"], hardware.TRITON_PROBLEM = "auto", "is left out of this benchmark"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints each start and stop
    if args.cpu_time:
        torch.set_num_threads(1)
    device, clock = "cuda" if on_gpu else "cpu", time.process_time if args.cpu_time else time.perf_counter
    setting = f"{torch.cuda.get_device_name() if on_gpu else f'CPU, {torch.get_num_threads()} threads'}, "
    setting += f"torch {torch.__version__}, {args.family}, {args.dtype}"
    print(f"{setting}\n{'':<24}{'stock ms':>10}{'patched':>10}{'ratio':>7}{'stock MiB':>11}{'patched':>9}")
    results = {}
    for shape in args.shapes:
        model = build(shape, args.family, getattr(torch, args.dtype), device)
        models = {"stock": model, "patched": patch(copy.deepcopy(model))}
        for case in args.cases:
            name = f"{shape} {case}"
            results[name] = compare(models, inputs_for(case, shape, device), args.rounds, clock)
            stock, ours = results[name]["stock"], results[name]["patched"]
            times = f"{stock['ms']:10.1f}{ours['ms']:10.1f}{ours['ms'] / stock['ms']:7.2f}"
            print(f"{name:<24}{times}{stock['peak_mib']:11.0f}{ours['peak_mib']:9.0f}", flush=True)
    if args.out:
        args.out.write_text(json.dumps({"setting": setting, "results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
