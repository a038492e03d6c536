"""The job of one worker process."""

import contextlib
import dataclasses
import os

import torch

from convergence import faults, table, training
from convergence.verdict import Run
from liger_patch import ops


def compare(row: table.Row, scale: table.Scale) -> list[Run]:
    """Every run of one row of the table, the truth first."""
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False  # or stock's convolutions would round the truth to three digits
    os.environ["LIGER_PATCH_BACKEND"] = "interpret" if scale.device == "cpu" else "triton"
    for implementation in ops.implementations():  # so that a fallback is an error, in the interpreter too
        ops.pin(implementation.op, "triton")
    patched = [] if row.control_only else [("patched", fault) for fault in (None, *faults.of(row))]
    runs, truth = [], None
    for arm, fault in (("stock", None), *patched):
        for precision in training.DTYPES:
            with faults.planted(faults.FAULTS[fault], scale) if fault else contextlib.nullcontext():
                trace = training.train(row, precision, arm == "patched", scale, truth)
            truth = truth or trace
            run: Run = row._asdict() | {"arm": arm, "precision": precision, "fault": fault}
            run |= {"fallbacks": trace.fallbacks, "graphed": trace.graphed}
            run |= {"held_out_before": trace.held_out_before, "held_out": trace.held_out}
            run |= {
                "distances": training.distances(trace, truth),
                "losses": [round(x, 7) for x in trace.losses.tolist()],
            }
            if (arm, precision, fault) == ("patched", "fp32", None) and table.calming_for(row.family, scale):
                run["distances"]["uncalmed"], fallbacks = _uncalmed(row, scale)
                run["fallbacks"] += [f"uncalmed, {each}" for each in fallbacks]
            runs.append(run)
    print("trained", *row, *["(controls)"] * row.control_only, flush=True)
    return runs


def _uncalmed(row: table.Row, scale: table.Scale) -> tuple[float, list[str]]:
    """How far one step's gradients are from stock's in the model as it is without calming, and what fell back."""
    scale = dataclasses.replace(scale, steps=1, calmed=False)
    truth = training.train(row, "fp32", False, scale)
    trace = training.train(row, "fp32", True, scale, truth)
    return training.distances(trace, truth)["first_gradients"], trace.fallbacks
