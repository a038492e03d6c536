"""The job of one worker process."""

import contextlib
import os

import torch

from convergence import faults, table, training
from convergence.verdict import Run
from liger_patch import ops


def compare(row: table.Row, scale: table.Scale) -> list[Run]:
    """Every run of one row of the table, the truth first."""
    torch.set_num_threads(1)
    os.environ["LIGER_PATCH_BACKEND"] = "interpret" if scale.device == "cpu" else "triton"
    for implementation in ops.implementations():  # so that a fallback is an error, in the interpreter too
        ops.pin(implementation.op, "triton")
    patched = [] if row.control_only else [("patched", fault) for fault in (None, *faults.of(row))]
    runs, truth = [], None
    for arm, fault in (("stock", None), *patched):
        for precision in training.DTYPES:
            with faults.planted(faults.FAULTS[fault], scale) if fault else contextlib.nullcontext():
                trace = training.train(row, precision, arm == "patched", scale)
            truth = truth or trace
            run: Run = row._asdict() | {"arm": arm, "precision": precision, "fault": fault}
            run |= {"fallbacks": trace.fallbacks, "graphed": trace.graphed}
            run |= {"held_out_before": trace.held_out_before, "held_out": trace.held_out}
            run |= {
                "distances": training.distances(trace, truth),
                "losses": [round(x, 7) for x in trace.losses.tolist()],
            }
            runs.append(run)
    print("trained", *row, *["(controls)"] * row.control_only, flush=True)
    return runs
