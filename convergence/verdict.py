"""Bounds from the control, and the judgement of each run against them.

Stock in fp32 is the truth. The control, stock in bf16, shows how far rounding alone takes a run from it.
"""

import math
from typing import Any

from convergence.table import METHODS

Run = dict[str, Any]

# Of the control's distance. bf16 has the factor of the accuracy rule; fp32, with 16 more bits, must be far closer.
ALLOWANCE = {"bf16": 2, "fp32": 1 / 16}
LEAST_FALL = 0.1  # of the held-out loss
# An uncalmed model is compared in fp32 alone and without a control. Stock bf16's gradients are up to 70% off there, so
# a bound taken from them would pass a gradient of zero.
UNCALMED = 1e-3


def judge(runs: list[Run]) -> list[str]:
    """Give each patched run its `shares` of the bounds and its `failures`. Returns what makes the suite fail."""
    problems = []
    for run in (run for run in runs if run["arm"] == "patched"):
        bounds = _bounds(runs, run)
        run["shares"] = {name: _share(distance, bounds[name]) for name, distance in run["distances"].items()}
        run["failures"] = [
            f"{name} is {share:.3g}x its bound" for name, share in run["shares"].items() if not share <= 1
        ]
        # A fault counts as caught only by a bound, and not by a loss that stays level or by a fallback.
        problems += [f"{title(run)}: {fallback}" for fallback in run["fallbacks"]]
        if run["fault"] is None:
            if not run["held_out"] < (1 - LEAST_FALL) * run["held_out_before"]:
                run["failures"].append("the loss did not fall")
            problems += [f"{title(run)}: {failure}" for failure in run["failures"]]
        elif not run["failures"]:
            problems.append(f"{title(run)}: the planted fault went unnoticed")
    return problems


def title(run: Run) -> str:
    method, fault = run["method"] != "full" and run["method"], run["fault"] and f"({run['fault']})"
    return " ".join(filter(None, (run["family"], run["layout"], method, run["precision"], fault)))


def _share(distance: float, bound: float) -> float:
    """A control that makes stock fp32's every choice of experts gives a bound of zero."""
    return distance / bound if bound else math.inf if distance else 0.0


def _kind(run: Run) -> tuple[Any, ...]:
    """Runs that do the same arithmetic on the same parameters. Checkpointing changes neither."""
    method = METHODS[run["method"]]
    return run["family"], method.lora, method.quantised, method.preference


def _bounds(runs: list[Run], run: Run) -> dict[str, float]:
    # One control can be close by luck, so those of the three layouts are pooled, and so is the single held-out number.
    controls = [r["distances"] for r in runs if (_kind(r), r["arm"], r["precision"]) == (_kind(run), "stock", "bf16")]
    widest = {name: max(control[name] for control in controls) for name in controls[0]}
    widest["held_out_loss"] = max(widest["held_out_loss"], widest["loss_curve"])
    return {name: ALLOWANCE[run["precision"]] * distance for name, distance in widest.items()} | {"uncalmed": UNCALMED}
