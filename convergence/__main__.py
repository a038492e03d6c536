"""Train stock and patched models from one seed on real text, and fail if they learn differently."""

import argparse
import concurrent.futures
import dataclasses
import json
import multiprocessing
import os
from pathlib import Path

import torch
import transformers

from convergence import plot, table, verdict
from convergence.comparison import compare


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m convergence", description=__doc__)
    parser.add_argument("--families", nargs="+", choices=table.FAMILIES, default=list(table.FAMILIES))
    parser.add_argument("--output", type=Path, default=Path("output"))
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    scale = table.GPU if torch.cuda.is_available() else table.INTERPRETER
    rows = [(family, layout) for family in reversed(args.families) for layout in table.LAYOUTS]
    workers = min(os.cpu_count() or 1, 9)
    if scale.device == "cuda":
        workers = min(workers, max(1, torch.cuda.mem_get_info()[0] // 2**31))
    with concurrent.futures.ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(compare, *row, scale) for row in rows]
        runs = [run for job in reversed(jobs) for run in job.result()]

    problems = verdict.judge(runs)
    print(f"\n{'run':<58}{'held-out loss':<16}largest share of a bound")
    for run in sorted((run for run in runs if run["arm"] == "patched"), key=lambda run: run["fault"] is not None):
        name, share = max(run["shares"].items(), key=lambda item: item[1])
        outcome = ("caught" if run["fault"] else "FAILED") if run["failures"] else ("MISSED" if run["fault"] else "ok")
        fall = f"{run['held_out_before']:.2f} -> {run['held_out']:.3f}"
        print(f"{verdict.title(run):<58}{fall:<16}{share:<10.3g}{name:<17}{outcome}")
    machine = torch.cuda.get_device_name() if scale.device == "cuda" else "Triton's interpreter"
    setting = {"machine": machine, "torch": torch.__version__, "transformers": transformers.__version__}
    record = {"setting": setting | dataclasses.asdict(scale), "problems": problems, "runs": runs}
    (args.output / "convergence.json").write_text(json.dumps(record) + "\n")
    plot.draw(runs, machine, args.output / "convergence.png")
    print(f"\nWrote convergence.json and convergence.png to {args.output}")
    if problems:
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()
