"""The picture of a convergence run: a column for each of its first six families."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from convergence.verdict import Run

STYLES: dict[tuple[str, str], dict[str, Any]] = {
    ("stock", "fp32"): {"color": "0.75", "linewidth": 3},
    ("stock", "bf16"): {"color": "0.2", "linewidth": 0.8},
    ("patched", "bf16"): {"color": "tab:orange", "linewidth": 0.8},
    ("patched", "fp32"): {"color": "tab:blue", "linewidth": 0.8},
}


def draw(runs: list[Run], heading: str, path: Path) -> None:
    runs = [run for run in runs if run["method"] == "full"]
    families = list(dict.fromkeys(run["family"] for run in runs))[:6]
    figure = Figure(figsize=(max(2.4 * len(families), 8), 5), layout="constrained")
    axes = figure.subplots(2, len(families), sharex=True, sharey="row", squeeze=False)
    for family, losses, gaps in zip(families, *axes, strict=True):
        shown = [run for run in runs if (run["family"], run["layout"], run["fault"]) == (family, "padded", None)]
        for run in shown:
            style = STYLES[run["arm"], run["precision"]]
            losses.plot(run["losses"], label=f"{run['arm']} {run['precision']}", **style)
            if run is not shown[0]:
                gaps.semilogy(
                    [max(abs(a - b), 1e-7) for a, b in zip(run["losses"], shown[0]["losses"], strict=True)], **style
                )
        losses.set_title(family)
        gaps.set_xlabel("step")
    axes[0, 0].set_ylabel("training loss")
    axes[1, 0].set_ylabel("distance from stock fp32")
    axes[0, 0].legend(frameon=False, fontsize=8)
    figure.suptitle(f"{heading}, padded batches")
    figure.savefig(path, dpi=90)
