"""Time training steps or `generate()` on the workloads of workloads.json, each arm in a process of its own."""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import arms, harness
from benchmarks.harness import WORKLOADS

ARMS = {
    "training": ("stock", "liger", "compiled", "expert", "ours"),
    "generation": ("stock", "liger", "static", "ours"),
}
WARM_UP, STEPS = 5, 7
# How far an arm may be from the first before the comparison is void. bf16 rounding stays well inside these.
AGREEMENT = {"first_loss": 0.002, "first_gradient_norm": 0.03, "last_loss": 0.01}


def training_batch(workload: dict[str, Any], vocabulary: int) -> tuple[dict[str, Tensor], int]:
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


def training(workload: dict[str, Any], arm: str) -> dict[str, Any]:
    model = arms.build(workload, arm).train()
    loss_of, (batch, tokens) = arms.loss_function(model, arm), training_batch(workload, model.config.vocab_size)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    seconds, losses, norms = [], [], []
    for step in range(WARM_UP + STEPS):
        if step == WARM_UP:
            torch.cuda.reset_peak_memory_stats()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(**batch)
        loss.backward()
        optimizer.step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
        if step in (0, WARM_UP - 1):  # LoRA's first matrices get no gradient until the second ones have moved
            norms.append(torch.stack([parameter.grad.norm(dtype=torch.float32) for parameter in trained]))
    milliseconds = harness.percentiles([1e3 * each for each in seconds[WARM_UP:]])
    return {
        "ms": milliseconds,
        "tokens_per_s": round(1e3 * tokens / milliseconds[1]),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2),
        "first_s": round(seconds[0], 1),
        "first_loss": losses[0],
        "last_loss": losses[-1],
        "first_gradient_norm": norms[0].norm().item(),
        "dead_gradients": int((~(norms[1] > 0)).sum()),
    }


def generation(workload: dict[str, Any], arm: str) -> dict[str, Any]:
    model, steps = arms.build(workload, arm).eval(), workload["new_tokens"]
    shape = (workload["batch"], workload["prompt"])
    prompt = torch.randint(10, model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0)).cuda()
    options = {"max_new_tokens": steps, "min_new_tokens": steps, "do_sample": False, "pad_token_id": 0}
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        cache = "static" if arm == "static" else None
        model.generate(prompt, attention_mask=torch.ones_like(prompt), cache_implementation=cache, **options).cpu()
        seconds.append(time.perf_counter() - start)
    milliseconds, peak = harness.percentiles([1e3 * s / steps for s in seconds[1:]]), torch.cuda.max_memory_allocated()
    with torch.no_grad():
        loss = model(prompt[:1, :512], labels=prompt[:1, :512]).loss.item()
    return {
        "ms": milliseconds,
        "tokens_per_s": round(1e3 * workload["batch"] / milliseconds[1]),
        "peak_gib": round(peak / 2**30, 2),
        "first_s": round(seconds[0], 1),
        "first_loss": loss,
    }


def objections(by_arm: dict[str, dict[str, Any]]) -> list[str]:
    """Why these figures cannot be compared, if they cannot."""
    found = [f"{arm} failed: {result['error']}" for arm, result in by_arm.items() if "error" in result]
    ran = {arm: result for arm, result in by_arm.items() if "error" not in result}
    for arm, result in ran.items():
        leader, first = next(iter(ran.items()))
        if result.get("dead_gradients"):
            found.append(f"{arm} leaves {result['dead_gradients']} gradients zero or NaN")
        for name, share in AGREEMENT.items():
            if name in result and not abs(result[name] - first[name]) <= share * abs(first[name]):
                found.append(f"{name} is {result[name]:.4f} for {arm} and {first[name]:.4f} for {leader}")
    return found


def in_own_process(function: Any, *args: Any) -> Any:
    with harness.processes(1, arms.PRELOAD) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=ARMS)
    parser.add_argument("--workloads", nargs="+", choices=[name for kind in ARMS for name in WORKLOADS[kind]])
    parser.add_argument("--arms", nargs="+", choices=sorted({arm for each in ARMS.values() for arm in each}))
    parser.add_argument("--output", type=Path, default=Path("output"))
    args = parser.parse_args()
    for given, known in ((args.workloads, WORKLOADS[args.kind]), (args.arms, ARMS[args.kind])):
        if strangers := set(given or ()) - set(known):
            parser.error(f"{args.kind} has no {', '.join(strangers)}")
    harness.require_gpu()
    measure, problems = training if args.kind == "training" else generation, []
    for name in args.workloads or WORKLOADS[args.kind]:
        by_arm: dict[str, Any] = {}
        for arm in args.arms or ARMS[args.kind]:
            try:
                by_arm[arm] = in_own_process(measure, WORKLOADS[args.kind][name], arm)
            except Exception as error:  # one arm out of memory should not cost the others their figures
                by_arm[arm] = {"error": f"{type(error).__name__}: {error}"[:300]}
            print(f"{name:<17} {arm:<9}", by_arm[arm], flush=True)
        found = [f"{name}: {each}" for each in objections(by_arm)]
        problems += found
        in_own_process(harness.save, args.output / f"{args.kind}.json", name, by_arm, found)
    if problems:
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()
