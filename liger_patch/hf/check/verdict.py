"""Whether a run's errors are rounding: they may be a few times those of a control run of the stock model."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

# The accuracy rule has 2 for one op. Here hundreds of tensors must all pass, each after all the layers.
FACTOR = 4
FLOORS = {"float32": 1e-4, "float16": 2**-10, "bfloat16": 2**-7}  # for 16 bits, a unit in the last place
SHOWN = 5


@dataclass(frozen=True)
class Errors:
    """Of one run: the norm of each difference from the reference, over the norm of the reference's value."""

    loss: float
    gradients: dict[str, float]
    lost: list[str]  # None in this run alone
    extra: list[str]  # None in the reference alone

    def finite(self) -> bool:
        return all(map(math.isfinite, (self.loss, *self.gradients.values())))


def judge(dtype: str, ours: Errors, control: Errors, parameters: int) -> dict[str, Any]:
    # One control run is one draw, and a small tensor's can be lucky. So a parameter takes the largest error of its
    # kind in any layer, and at least the model's median.
    typical, floor = median(control.gradients.values()), FLOORS[dtype]
    noise: dict[str, float] = defaultdict(lambda: typical)
    for name, error in control.gradients.items():
        noise[_kind(name)] = max(noise[_kind(name)], error)

    def gradient(name: str, error: float, fault: str | None = None) -> dict[str, Any]:
        return _row(name, error, control.gradients.get(name, 0.0), FACTOR * noise[_kind(name)] + floor, fault)

    rows = [gradient(name, error) for name, error in ours.gradients.items()]
    rows += [gradient(name, math.inf, "its gradient is None, and stock's is not") for name in ours.lost]
    rows += [gradient(name, math.inf, "it has a gradient, and stock's is None") for name in ours.extra]
    rows.sort(key=lambda row: (_excess(row) if row["fault"] else 0, row["difference"]), reverse=True)
    loss = _row("loss", ours.loss, control.loss, max(FACTOR * control.loss, typical) + floor)
    mismatched = sum(row["fault"] is not None for row in rows)
    return {
        "dtype": dtype,
        "match": not (mismatched or loss["fault"]),
        "certain": bool(ours.lost or ours.extra) or not ours.finite(),
        "loss": loss,
        "gradients": rows[:SHOWN],
        "compared": len(rows),
        "mismatched": mismatched,
        "without_gradient": parameters - len(rows),
    }


def worst(comparisons: list[dict[str, Any]]) -> dict[str, Any]:
    return max((row for each in comparisons for row in (each["loss"], *each["gradients"])), key=_excess)


def median(values: Iterable[float]) -> float:
    return statistics.median(list(values) or [0.0])


def _row(name: str, error: float, control: float, allowed: float, fault: str | None = None) -> dict[str, Any]:
    if not math.isfinite(error):
        error, fault = math.inf, fault or "it is not finite"
    elif error > allowed:
        fault = "it differs by more than rounding"
    return {"name": name, "difference": error, "control": control, "allowed": allowed, "fault": fault}


def _excess(row: dict[str, Any]) -> float:
    return row["difference"] / row["allowed"]


def _kind(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)
