"""Draw the charts, and rewrite the tables in the docs, from the JSON files that the benchmarks wrote."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.tables import NAMES, PASSES, arms_of, tables, why_missing

ROOT = Path(__file__).parent.parent
PAGES = ("README.md", "docs/performance.md", "docs/models.md")


def jobs_chart(results: dict[str, Any], gpu: str) -> Figure:
    figure, arms = Figure(figsize=(10, 5.8), layout="constrained"), arms_of(results)
    axes, greys = figure.subplots(), iter(("0.8", "0.6", "0.35"))
    for index, arm in enumerate(arms):
        places = [place + (index + 1) / (len(arms) + 1) - 0.5 for place in range(len(results))]
        speeds = [x["stock"]["ms"][1] / x[arm]["ms"][1] if "ms" in x.get(arm, ()) else 0 for x in results.values()]
        style = {"label": NAMES.get(arm, arm), "color": "C0" if arm == "ours" else next(greys)}
        bars = axes.barh(places, speeds, 1 / (len(arms) + 1), **style)
        labels = [why_missing(x.get(arm)) or f"{speed:.1f}x" for x, speed in zip(results.values(), speeds, strict=True)]
        axes.bar_label(bars, labels, padding=2, fontsize=8)
    axes.set_yticks(range(len(results)), list(results))
    axes.set(xlabel="speed over stock", title=f"One step of a whole job, {gpu}", ylim=(len(results) - 0.5, -0.5))
    axes.legend(frameon=False)
    return figure


def kernels_chart(results: dict[str, Any], gpu: str) -> Figure:
    def share(figures: dict[str, Any]) -> float:
        return 100 * (figures.get("both") or figures.get("forward") or {}).get("share_of_limit", 0)

    figure = Figure(figsize=(10, 11), layout="constrained")
    axes, places = figure.subplots(), range(len(results))
    best = [
        max((share(each) for arm, each in case["arms"].items() if arm != "ours"), default=0)
        for case in results.values()
    ]
    axes.barh(
        [p - 0.2 for p in places], [share(case["arms"]["ours"]) for case in results.values()], 0.4, label="liger_patch"
    )
    axes.barh([p + 0.2 for p in places], best, 0.4, color="0.7", label="best peer")
    axes.set_yticks(places, list(results), fontsize=8)
    axes.set(xlabel="% of copy or matmul speed, both passes", title=gpu, ylim=(len(results), -1))
    figure.legend(frameon=False, loc="outside lower center", ncols=2)
    return figure


def sparsemax_chart(results: dict[str, Any], gpu: str) -> Figure:
    sweep = {int(name.split("x")[-1]): case["arms"] for name, case in results.items() if name.startswith("sparsemax")}
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for which, axes in zip(PASSES, figure.subplots(1, 3, sharey=True), strict=True):
        for arm in arms_of({str(width): by_arm for width, by_arm in sweep.items()}):
            points = {
                width: by_arm[arm][which]["us"] for width, by_arm in sweep.items() if which in by_arm.get(arm, ())
            }
            low, median, high = zip(*points.values(), strict=True)
            axes.loglog(list(points), median, marker=".", label=NAMES.get(arm, arm))
            axes.fill_between(list(points), low, high, alpha=0.3)
        axes.set(title=which, xlabel="columns")
    figure.axes[0].set_ylabel("us")
    figure.axes[1].legend(frameon=False, fontsize=8)
    figure.suptitle(f"Sparsemax of 4x512 fp32 rows, {gpu}")
    return figure


def rewritten(text: str, generated: dict[str, str]) -> str:
    """`text` with what stands between each `<!-- name -->` and its `<!-- end -->` made afresh."""
    pattern = r"<!-- ([\w-]+) -->\n.*?<!-- end -->"
    return re.sub(pattern, lambda found: f"<!-- {found[1]} -->\n{generated[found[1]]}\n<!-- end -->", text, flags=re.S)


def load(folder: Path) -> dict[str, Any]:
    return {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results", help="the folder of JSON files")
    records = load(parser.parse_args().results)
    generated = tables(records)
    charts = {"jobs": ("jobs", jobs_chart), "kernels": ("kernels", kernels_chart)}
    charts["sparsemax"] = "kernels", sparsemax_chart
    for name, (kind, chart) in charts.items():
        chart(records[kind]["results"], records[kind]["setting"]["gpu"]).savefig(
            ROOT / f"docs/images/{name}.png", dpi=90
        )
    for page in (ROOT / name for name in PAGES):
        page.write_text(rewritten(page.read_text(), generated))


if __name__ == "__main__":
    main()
