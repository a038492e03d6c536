"""Train stock and patched models from one seed on real text, and fail if they learn differently."""

import argparse
import concurrent.futures
import dataclasses
import json
import multiprocessing
import os
import traceback
from pathlib import Path
from typing import Any

import torch
import transformers

from convergence import faults, plot, table, verdict
from convergence.comparison import compare


def train_all(rows: list[table.Row], scale: table.Scale, workers: int) -> tuple[list[verdict.Run], list[str]]:
    """The runs, and the errors of rows that raised, which do not cost the other rows their results."""

    def turn(row: table.Row) -> tuple[Any, ...]:
        # Long jobs first. Among equals the families alternate, so that later jobs find their kernels compiled.
        return row.control_only, not faults.of(row), row.method != "lora", row.method != "full", row.layout

    if scale.device == "cuda":
        workers = min(workers, max(1, torch.cuda.mem_get_info()[0] // 2**31))
    runs, errors = [], []
    with concurrent.futures.ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        jobs = {row: pool.submit(compare, row, scale) for row in sorted(reversed(rows), key=turn)}
        for row in rows:
            try:
                runs += jobs[row].result()
            except Exception as error:
                traceback.print_exception(error)
                errors.append(f"{' '.join(row)}: {type(error).__name__}: {error}")
    return runs, errors


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m convergence", description=__doc__)
    parser.add_argument("--families", nargs="+", choices=("all", *table.FAMILIES), default=list(table.DEFAULT))
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 14), help="processes at once")
    parser.add_argument("--output", type=Path, default=Path("output"))
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    scale = table.GPU if torch.cuda.is_available() else table.INTERPRETER
    runs, problems = train_all(
        table.rows(table.FAMILIES if "all" in args.families else args.families), scale, max(1, args.workers)
    )
    if not any(run["method"] == "full" for run in runs):
        raise SystemExit("\n".join(problems))

    problems += verdict.judge(runs)
    if not table.CAN_QUANTISE:
        print("QLoRA is left out, as bitsandbytes is not installed.")
    print(f"\n{'run':<58}{'held-out loss':<16}largest share of a bound")
    for run in sorted((run for run in runs if run["arm"] == "patched"), key=lambda run: run["fault"] is not None):
        name, share = max(run["shares"].items(), key=lambda item: item[1])
        outcome = ("caught" if run["fault"] else "FAILED") if run["failures"] else ("MISSED" if run["fault"] else "ok")
        outcome = "FELL BACK" if run["fallbacks"] else outcome + " (on CUDA graphs)" * run["graphed"]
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
