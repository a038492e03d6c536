"""Measure whole models on the workloads of workloads.json, each arm in a process of its own."""

import argparse
import importlib.util
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import generation, harness, jobs, long_step, trainer, training, turns
from benchmarks.harness import WORKLOADS


def first_call(workload: dict[str, Any], arm: str) -> dict[str, float]:
    """The seconds of the first step or `generate()` call, with Triton's cache empty and then as that left it."""
    with tempfile.TemporaryDirectory() as cache:
        return {f"{state}_s": in_own_process(_first_seconds, workload, arm, cache) for state in ("cold", "warm")}


def _first_seconds(workload: dict[str, Any], arm: str, cache: str) -> float:
    os.environ["TRITON_CACHE_DIR"] = cache
    return round((generation if "new_tokens" in workload else training).first_seconds(workload, arm), 1)


def apart(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: in_own_process(function, *args)


TRAINING_ARMS = ("stock", "liger", "compiled", "expert", "ours")
# A kind of benchmark -> what measures one arm on one workload, the arms, and the workloads.
KINDS: dict[str, tuple[Callable[..., Any], tuple[str, ...], dict[str, Any]]] = {
    "jobs": (jobs.measure, ("stock", "liger", "unsloth", "ours"), WORKLOADS["jobs"]),
    "first_loss": (jobs.measure, ("fp32", "stock", "liger", "ours"), {"gemma4": WORKLOADS["jobs"]["sft-gemma4-lora"]}),
    "training": (apart(training.measure), TRAINING_ARMS, WORKLOADS["training"]),
    "families": (apart(training.measure), ("stock", "liger", "ours"), WORKLOADS["families"]),
    "largest": (apart(training.measure), ("ours",), WORKLOADS["largest"]),
    "options": (apart(training.measure), ("ours", "torchao", "fp8"), WORKLOADS["options"]),
    "long_step": (apart(long_step.measure), ("ours",), WORKLOADS["long_step"]),
    "lengths": (apart(training.over_lengths), ("stock", "liger", "expert", "ours"), WORKLOADS["lengths"]),
    "longest": (apart(training.longest), TRAINING_ARMS, WORKLOADS["longest"]),
    "trainer": (apart(trainer.measure), ("stock", "liger", "ours"), WORKLOADS["trainer"]),
    "generation": (apart(generation.measure), ("stock", "liger", "static", "plain", "ours"), WORKLOADS["generation"]),
    "first_call": (first_call, ("ours",), WORKLOADS["training"] | WORKLOADS["generation"]),
}
OPTIONAL = ("unsloth", "torchao")  # arms that run by default only if the package of that name is installed
# The others time their first steps, or depend on how much of the GPU's memory is free.
SIDE_BY_SIDE = ("jobs", "first_loss", "training", "families", "generation")
# How far an arm may be from the first before the comparison is void. bf16 rounding stays well inside these.
AGREEMENT = {"first_loss": 0.002, "first_gradient_norm": 0.03, "last_loss": 0.01, "batches_per_step": 0}


def objections(by_arm: dict[str, dict[str, Any]]) -> list[str]:
    """Why these figures cannot be compared, if they cannot."""
    found = [f"{arm} failed: {result['error']}" for arm, result in by_arm.items() if "error" in result]
    ran = {arm: result for arm, result in by_arm.items() if "error" not in result}
    for arm, result in ran.items():
        if result.get("dead_gradients"):
            found.append(f"{arm} leaves {result['dead_gradients']} gradients zero or NaN")
        for name, share in AGREEMENT.items():
            leader, first = next((each for each in ran.items() if name in each[1]), (arm, result))
            if name in result and not abs(result[name] - first[name]) <= share * abs(first[name]):
                found.append(f"{name} is {result[name]:.4f} for {arm} and {first[name]:.4f} for {leader}")
    return found


def in_own_process(function: Any, *args: Any) -> Any:
    with harness.processes(1, ["torch"]) as pool:
        return pool.submit(function, *args).result()


def measured(measure: Callable[..., Any], runs: list[tuple[Any, str]], together: int) -> Iterator[dict[str, Any]]:
    """Each run's figures, in order. They start in rounds, as a newcomer's warm-up would hold up all who are ready."""

    def attempt(run: tuple[Any, str]) -> dict[str, Any]:
        try:
            return measure(*run)
        except Exception as error:  # one arm out of memory should not cost the others their figures
            return {"error": f"{type(error).__name__}: {error}"[:300]}

    for start in range(0, len(runs), together):
        with ThreadPoolExecutor(together) as threads:
            results = list(threads.map(attempt, runs[start : start + together]))
        yield from results


@turns.shared()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("--workloads", nargs="+")
    parser.add_argument("--arms", nargs="+")
    parser.add_argument("--output", type=Path, default=Path("output"))
    parser.add_argument("--side-by-side", type=int, default=1, metavar="N", help="how many arms warm up at once")
    args = parser.parse_args()
    (measure, all_arms, workloads), problems = KINDS[args.kind], []
    for given, known in ((args.workloads, workloads), (args.arms, all_arms)):
        if strangers := set(given or ()) - set(known):
            parser.error(f"{args.kind} has no {', '.join(strangers)}; it has {', '.join(known)}")
    if args.side_by_side < 1:
        parser.error("--side-by-side must be at least 1")
    if args.side_by_side > 1 and args.kind not in SIDE_BY_SIDE:
        parser.error(f"{args.kind} needs the GPU to itself; --side-by-side is for {', '.join(SIDE_BY_SIDE)}")
    harness.require_gpu()
    installed = [arm for arm in all_arms if arm not in OPTIONAL or importlib.util.find_spec(arm)]
    names, arms = args.workloads or workloads, args.arms or installed
    results = measured(measure, [(workloads[name], arm) for name in names for arm in arms], args.side_by_side)
    for name in names:
        by_arm: dict[str, Any] = {}
        for arm in arms:
            by_arm[arm] = next(results)
            print(f"{name:<17} {arm:<9}", by_arm[arm], flush=True)
        found = [f"{name}: {each}" for each in objections(by_arm)]
        problems += found
        in_own_process(harness.save, args.output / f"{args.kind}.json", name, by_arm, found)
    if problems:
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()
