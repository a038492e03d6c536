"""The results as text. Everything here is also in the JSON."""

from typing import Any


def of_environment(sections: dict[str, dict[str, Any]]) -> str:
    lines = []
    for title, section in sections.items():
        lines += [title] * bool(section)
        lines += [f"  {name:<24} {'none' if value is None else value}" for name, value in section.items()]
    return "\n".join(lines)


def of_check(result: dict[str, Any]) -> str:
    blocks = [
        _model(result),
        result["report"],
        *map(_comparison, result["comparisons"]),
        _step(result["step"]) if result["step"] else "",
        "\n".join(f"Note: {note}" for note in result["notes"]),
        _verdict(result),
    ]
    return "\n\n".join(filter(None, blocks))


def _model(result: dict[str, Any]) -> str:
    line = "{layers} layers, {parameters:,} parameters, {weights} weights".format_map(result)
    line = f"{result['base_model'] or result['model']}: {line}" + " in 4 bits" * result["four_bit"]
    if not (adapter := result["adapter"]):
        return line
    name = f"{result['model']}: " if result["base_model"] else ""
    kind = adapter["type"] + (f" of rank {adapter['rank']}" if adapter["rank"] else "")
    return f"{line}\n{name}{kind}, {adapter['parameters']:,} trained parameters, {adapter['weights']} weights"


def _comparison(comparison: dict[str, Any]) -> str:
    rows = [comparison["loss"], *comparison["gradients"]]
    width = max(len(row["name"]) for row in rows)
    lines = [
        f"Patched in {comparison['dtype']}, relative to stock in float32 with eager attention",
        f"  {'':<{width}}  difference   control   allowed",
    ]
    for row in rows:
        figures = f"{row['difference']:10.1e}{row['control']:10.1e}{row['allowed']:10.1e}"
        lines.append(f"  {row['name']:<{width}}  {figures}" + (f"  MISMATCH: {row['fault']}" if row["fault"] else ""))
    lines.append(f"  Gradients: {comparison['compared']} compared, {comparison['mismatched']} mismatched")
    if comparison["without_gradient"]:
        lines[-1] += f", {comparison['without_gradient']} None on both sides"
    return "\n".join(lines)


def _step(step: dict[str, Any]) -> str:
    lines = [
        f"Forward and backward on {step['rows']} x {step['length']} tokens; stock has {step['attention']} attention"
    ]
    for arm in ("stock", "patched"):
        cost = step[arm]
        lines.append(f"  {arm:<8}" + (f"{cost['ms']:9.1f} ms{cost['peak_gib']:8.2f} GiB" if cost else " out of memory"))
    if step["speedup"] is not None:
        saved = step["saved_gib"]
        lines.append(f"  {step['speedup']:.2f}x the speed, {abs(saved):.2f} GiB {'more' if saved < 0 else 'saved'}")
    return "\n".join(lines)


def _verdict(result: dict[str, Any]) -> str:
    verdict = "MATCH: loss and gradients are stock's, to rounding."
    if not result["match"]:
        verdict = "MISMATCH: the patched model differs from stock. Please report this with `liger-patch env`."
    remarks = {
        "none": "\nNo Triton kernel ran: this checked the patching on plain torch, and says nothing about the kernels.",
        "interpreted": "\nThe Triton kernels ran in the interpreter, not on a GPU.",
    }
    return verdict + remarks.get(result["kernels"], "")
