"""The docs' tables, from the benchmarks' results and from the table of families."""

import textwrap
from collections.abc import Callable, Iterable
from typing import Any

from liger_patch.hf.families import FAMILIES
from liger_patch.hf.plan.placement import of_family

NAMES = {
    "ours": "liger_patch", "liger": "Liger", "cudnn": "cuDNN", "flash2": "FlashAttention-2", "adasplash": "AdaSplash",
    "varlen": "varlen_attn", "static": "static cache, compiled", "plain": "`fast_generate=False`",
    "unsloth": "Unsloth", "fp8": "liger_patch, `fp8=True`",
}  # fmt: skip
PASSES = ("forward", "backward", "both")
Results = dict[str, dict[str, Any]]  # by workload, then by arm


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def arms_of(results: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(arm for by_arm in results.values() for arm in by_arm))


def why_missing(result: dict[str, Any] | None, absent: str = "not run") -> str | None:
    return absent if result is None else "failed" if "error" in result else None


def arms_table(
    first: str, results: Results, cell: Callable[[Any], str], absent: str = "not run", **more: Callable[[Any], str]
) -> str:
    """A column for each arm, then one for each of `more`, which are given a workload's arms."""

    def text(result: dict[str, Any] | None) -> str:
        return why_missing(result, absent) or cell(result)

    arms = arms_of(results)
    rows = ([name, *(text(x.get(arm)) for arm in arms), *(f(x) for f in more.values())] for name, x in results.items())
    return table([first, *(NAMES.get(arm, arm) for arm in arms), *(name.replace("_", " ") for name in more)], rows)


def lead_over(*peers: str, of: str = "ours") -> Callable[[Any], str]:
    def lead(by_arm: dict[str, Any]) -> str:
        times = [by_arm[arm]["ms"][1] for arm in peers if "ms" in by_arm.get(arm, ())]
        return f"{min(times) / by_arm[of]['ms'][1]:.2f}x" if times and "ms" in by_arm[of] else ""

    return lead


OVER_THE_FASTEST = lead_over("stock", "liger", "unsloth")


def time_and_memory(result: dict[str, Any]) -> str:
    return f"{result['ms'][1]:,.0f} ({result['peak_gib']:.1f})"


def steps_table(results: Results, first: str = "Workload", absent: str = "not run") -> str:
    leads = {"over_Liger": lead_over("liger")}
    leads |= {"over_torch.compile": lead_over("compiled", "expert")} if "expert" in arms_of(results) else {}
    return arms_table(first, results, time_and_memory, absent, **leads)


def jobs_table(results: Results) -> str:
    return arms_table(
        "Job",
        results,
        time_and_memory,
        over_the_fastest=OVER_THE_FASTEST,
        slowest_step=lambda x: f"{x['ours']['slowest_ms']:,}",
        GPU_busy=lambda x: f"{x['ours']['busy_share']:.0%}",
        first_step=lambda x: f"{x['ours']['first_step_s']:.0f} s",
    )


def without_kernels_table(results: Results) -> str:
    def cell(arms: dict[str, Any]) -> str:
        return "{:.2f} ({:.2f})".format(*(arms["patched"][name] / arms["stock"][name] for name in ("ms", "peak_mib")))

    shapes, cases = (list(dict.fromkeys(name.split(" ", 1)[place] for name in results)) for place in (0, 1))
    return table(["Case", *shapes], ([case, *(cell(results[f"{x} {case}"]) for x in shapes)] for case in cases))


def by_length(by_arm: dict[str, Any]) -> Results:
    sweeps = {arm: result.get("by_length", {}) for arm, result in by_arm.items()}
    return {f"{int(n):,}": {arm: sweep[n] for arm, sweep in sweeps.items() if n in sweep} for n in sweeps["ours"]}


def generation_table(results: Results) -> str:
    return arms_table(
        "Workload",
        results,
        lambda x: f"{x['ms'][1]:.{1 if x['ms'][1] >= 10 else 2}f}",
        over_static=lead_over("static"),
        tokens_a_second=lambda x: f"{x['ours']['tokens_per_s']:,}",
        share_of_bandwidth=lambda x: f"{x['ours']['share_of_bandwidth'] or 0:.0%}",
    )


def first_call_table(results: Results) -> str:
    rows = ([name, *(f"{x['ours'][state]:.1f}" for state in ("cold_s", "warm_s"))] for name, x in results.items())
    return table(["Workload", "Empty cache, s", "Filled cache, s"], rows)


def families_table() -> str:
    def lacks(family: Any) -> list[str | None]:
        return [of_family(family, part) for part in ("layer", "padding_free")]

    reasons = list(dict.fromkeys(why for each in FAMILIES.values() for why in lacks(each) if why))

    def row(family: Any) -> list[str]:
        extras = {"experts": "Experts", "delta layers": "GatedDeltaNet", "images": "ForConditionalGeneration"}
        has = [
            name
            for name, cls in extras.items()
            if family.cls(cls) and not (name == "images" and family.model_type.endswith("_text"))
        ]
        verdicts = [f"no ({reasons.index(why) + 1})" if why else "yes" for why in lacks(family)]
        return [f"`{family.model_type}`", ", ".join(has), *verdicts, "no" if any(lacks(family)) else "yes"]

    key = "\n".join(f"{number}. {why[0].upper()}{why[1:]}." for number, why in enumerate(reasons, 1))
    header = ["Family", "May have", "Fused layer", "Padding-free", "Fast `generate()`"]
    return f"{table(header, map(row, FAMILIES.values()))}\n\n{key}"


def kernels_table(results: dict[str, Any], bound: str) -> str:
    def joined(figures: dict[str, Any], text: Any, passes: tuple[str, ...] = PASSES) -> str:
        return " / ".join(text(figures[which]) for which in passes if which in figures) or "failed"

    def median(timing: dict[str, Any]) -> str:
        return f"{timing['us'][1]:,.{0 if timing['us'][1] >= 100 else 1}f}"

    rows = []
    for name, case in results.items():
        ours, peers = case["arms"]["ours"], {arm: each for arm, each in case["arms"].items() if arm != "ours"}
        others = "; ".join(f"{NAMES.get(arm, arm)} {joined(each, median)}" for arm, each in peers.items())
        share = joined(ours, lambda timing: f"{timing['share_of_limit']:.0%}")
        if case["bound"] == bound:
            rows.append([name, joined(ours, median), share, f"{ours.get('peak_mib', 0):,.0f}", others])
    return table(["Case", "liger_patch, us", f"Share of {bound} speed", "Peak MiB", "Peers, us"], rows)


def _only(results: Results, *arms: str) -> Results:
    return {name: {arm: by_arm[arm] for arm in arms if arm in by_arm} for name, by_arm in results.items()}


def tables(records: dict[str, Any]) -> dict[str, str]:
    results = {kind: record.get("results") for kind, record in records.items()}
    setting = ", ".join(f"{name} {value}" for name, value in records["jobs"]["setting"].items())
    return {
        "jobs": jobs_table(results["jobs"]),
        "headline": arms_table("Job", results["jobs"], time_and_memory, over_the_fastest=OVER_THE_FASTEST),
        "optimizer": arms_table(
            "Parameters", results["optimizer"], lambda x: f"{x['device_ms']:.2f} ({x['share_of_bandwidth']:.0%})"
        ),
        "without-kernels": without_kernels_table(results["without_kernels_cpu"] | results["without_kernels_gpu"]),
        "training": steps_table(results["training"]),
        "options": arms_table("Workload", _only(results["options"], "ours"), time_and_memory),
        "fp8": arms_table(
            "Workload",
            _only(results["options"], "torchao", "fp8"),
            time_and_memory,
            over_torchao=lead_over("torchao", of="fp8"),
        ),
        "lengths": steps_table(by_length(results["lengths"]["llama1b"]), "Tokens", "does not fit"),
        "generation": generation_table(results["generation"]),
        "first-call": first_call_table(results["first_call"]),
        "copy-bound": kernels_table(results["kernels"], "copy"),
        "matmul-bound": kernels_table(results["kernels"], "matmul"),
        "setting": textwrap.fill(f"{setting}.", 120, break_on_hyphens=False),
        "families": families_table(),
    }
