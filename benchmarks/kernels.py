"""Time each op beside its peers and beside what the hardware allows."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.cases import CASES, Arm, Case

AGREEMENT = 0.05  # of an output's or gradient's norm; it leaves room for AdaSplash, which is approximate


def passes(case: Case, arm: Arm) -> dict[str, Callable[[], Any]]:
    """Each on its own copy of the inputs, since some peers overwrite theirs."""
    inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in case.inputs]
    leaves = [x for x in inputs if x.requires_grad]

    def forward() -> tuple[Tensor, ...]:
        outputs = arm(*inputs)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    if not leaves:
        return {"forward": forward}
    kept, generator = forward(), torch.Generator("cuda").manual_seed(0)
    upstream = [torch.empty_like(x).copy_(torch.randn(x.shape, device="cuda", generator=generator)) for x in kept]
    upstream = [torch.ones_like(x) for x in kept] if case.upstream_is_one else upstream
    with torch.no_grad():
        for copy, original in zip(inputs, case.inputs, strict=True):
            copy.data.copy_(original)

    def both() -> tuple[Tensor, ...]:
        outputs = forward()
        return *(x.detach() for x in outputs), *torch.autograd.grad(outputs, leaves, upstream)

    if case.both_passes_only or arm in case.in_place:  # the fused forms make their gradients in the forward pass
        return {"both": both}
    return {"both": both, "forward": forward, "backward": lambda: torch.autograd.grad(kept, leaves, upstream, True)}


def limits(case: Case, matmul_rate: float) -> dict[str, float]:
    """Microseconds for a copy that moves the same bytes, or for the same operations at a large matmul's rate."""

    def copy(count: int) -> float:
        source = torch.randn(count // 8, device="cuda")
        return harness.time_on_gpu(source.clone)[0][1]

    times = [copy(n) for n in case.bytes_moved] or [1e6 * n / matmul_rate for n in case.operations]
    return dict(zip(("forward", "backward", "both"), times + [sum(times)] * (len(times) - 1), strict=False))


def measure(name: str, arms: list[str] | None, matmul_rate: float) -> tuple[dict[str, Any], list[str]]:
    case, problems, ours = CASES[name](), [], None
    limit, result = limits(case, matmul_rate), {}
    for arm in (arm for arm in case.arms if not arms or arm in arms):
        try:
            calls = passes(case, case.arms[arm])
            whole = next(iter(calls.values()))
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            values = whole()
            figures: dict[str, Any] = {"peak_mib": round((torch.cuda.max_memory_allocated() - before) / 2**20, 1)}
            ours = ours or values
            gap = max(
                ((a.float() - b.float()).norm() / b.float().norm()).item() for a, b in zip(values, ours, strict=True)
            )
            figures["gap_to_first"] = round(gap, 5)
            if not gap <= AGREEMENT:
                problems.append(f"{name}: {arm} differs by {gap:.3f}")
            for which, call in calls.items():
                us, host = harness.time_on_gpu(call)
                figures[which] = {"us": us, "host_us": host, "share_of_limit": round(limit[which] / us[1], 3)}
        except Exception as error:
            figures = {"error": f"{type(error).__name__}: {error}"[:300]}
            problems.append(f"{name}: {arm} failed: {figures['error']}")
        result[arm] = figures
    return {"bound": "copy" if case.bytes_moved else "matmul", "limit_us": limit, "arms": result}, problems


def prepare() -> None:
    os.environ["LIGER_PATCH_BACKEND"] = "triton"  # so that our arm is never a fallback
    torch._functorch.config.donated_buffer = False  # or a compiled backward pass cannot be run twice
    torch._dynamo.config.recompile_limit = 64


def compile_case(name: str, arms: list[str] | None) -> None:
    """Fill the compilers' caches on disk. A failure shows again when the case is timed."""
    prepare()
    case = CASES[name]()
    for arm in case.arms:
        if arm not in ("torch", "entmax") and (not arms or arm in arms):
            next(iter(passes(case, case.arms[arm]).values()))()
            torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=[""], help="run those whose names start with one of these")
    parser.add_argument("--arms", nargs="+", help="ours, torch, liger, compiled, flex, cudnn, ...")
    parser.add_argument("--output", type=Path, default=Path("output"))
    args = parser.parse_args()
    if not (names := [name for name in CASES if name.startswith(tuple(args.cases))]):
        parser.error(f"no such case; there are: {'; '.join(CASES)}")
    harness.require_gpu()
    with harness.processes(min(os.cpu_count() or 1, 12), ["benchmarks.cases"]) as pool:
        for name in reversed(names):
            pool.submit(compile_case, name, args.arms)
    prepare()
    square = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    matmul_rate = 2 * 8192**3 / harness.time_on_gpu(lambda: square @ square)[0][1] * 1e6
    results, problems = {}, []
    for name in names:
        results[name], found = measure(name, args.arms, matmul_rate)
        problems += found
        print(name, "| limit", " / ".join(f"{us:.1f}" for us in results[name]["limit_us"].values()), end="")
        for arm, figures in results[name]["arms"].items():
            medians = [str(figures[which]["us"][1]) for which in ("forward", "backward", "both") if which in figures]
            print(f" | {arm}", " / ".join(medians), end="")
        print(flush=True)
        harness.save(args.output / "kernels.json", name, results[name], found)
    if problems:
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()
