"""What runs each part of a model, as things stand when it is asked."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import nn

from liger_patch import registry
from liger_patch.hf import decoder_layer, head, layers, masks, patcher
from liger_patch.hf.attachment import is_attached
from liger_patch.hf.families import Family, find_models
from liger_patch.hf.options import PARTS, Options
from liger_patch.hf.parts import Placement, decoders
from liger_patch.ops import _half_layers as halves


@dataclass(frozen=True)
class Entry:
    model: str
    part: str
    modules: int  # how many run on `op`
    op: str | None
    implementation: str | None
    notes: tuple[str, ...]  # what was left alone or passed over, and why


@dataclass(frozen=True)
class Report:
    entries: tuple[Entry, ...]

    def __getitem__(self, part: str) -> Entry:
        return {entry.part: entry for entry in reversed(self.entries)}[part]

    def __str__(self) -> str:
        lines = []
        for entry in self.entries:
            if entry.part == PARTS[0]:
                lines.append(entry.model)
            runs = f"{entry.implementation} {entry.op} x{entry.modules}" if entry.modules else "left alone"
            lines.append(f"  {entry.part:<10} {runs}" + (f": {'; '.join(entry.notes)}" if entry.notes else ""))
        return "\n".join(lines)

    __repr__ = __str__


def report(model: nn.Module) -> Report:
    """For each part: which implementation runs it, or why it was left alone. Print it."""
    return Report(tuple(entry for each, family in find_models(model) for entry in _entries(each, family)))


def _entries(model: Any, family: Family) -> list[Entry]:
    title = f"{type(model).__name__} on {model.device}, {model.dtype}"
    if (record := patcher.record_of(model)) is None:
        return [Entry(title, part, 0, None, None, ("the model is not patched",)) for part in PARTS]
    placements, entries = patcher.plan(model, family, record.options), []
    for part in PARTS:
        placement = placements.get(part, Placement([], ["switched off"]))
        running = [module for module in placement.modules if is_attached(module)]
        refusals = placement.refusals + ["it came after patching"] * (len(placement.modules) - len(running))
        if part in ("attention", "layer") and running and (reason := _mask_obstacle(model, family)):
            running, refusals = [], [reason]
        if part == "layer":
            obstacles = {layer: decoder_layer.layer_obstacle(layer) for layer in running}
            running, refusals = (
                [k for k, v in obstacles.items() if not v],
                refusals + [v for v in obstacles.values() if v],
            )
        notes = [f"{n} left alone, as {why}" if running else why for why, n in Counter(refusals).items()]
        if not running:
            entries.append(Entry(title, part, 0, None, None, tuple(notes or ["the model has none"])))
            continue
        if part == "layer":
            fused = halves.on_kernels(model.device, model.dtype)
            notes.append("in calls without a cache" if fused else "op by op, as the parts above are not all Triton's")
            entries.append(
                Entry(title, part, len(running), "decoder layer", "triton" if fused else "torch", tuple(notes))
            )
            continue
        op, traits, remarks = _call(model, part, running[0], record.options)
        choice = registry.explain(op, model.device, model.dtype, traits)
        if "triton" in choice.passed_over:
            remarks.append(f"triton {choice.passed_over['triton']}")
        entries.append(Entry(title, part, len(running), op, choice.name, (*notes, *remarks)))
    return entries


def _mask_obstacle(model: Any, family: Family) -> str | None:
    return next(filter(None, map(masks.obstacle, decoders(model, family))), None)


def _call(model: Any, part: str, module: Any, options: Options) -> tuple[str, tuple[str, ...], list[str]]:
    """The op that `module` calls for `part`, the traits of that call, and any remarks."""
    if part == "mlp":
        return "swiglu" if layers.activation_of(module) == "silu" else "geglu", (), []
    if part == "softmax":
        return options.attention_normalizer, (), ["where the scores are formed, as for output_attentions"]
    if part == "attention":
        if options.attention_normalizer != "softmax":
            return options.attention_normalizer, (), ["the scores are formed"]
        traits = ("softcap",) * (getattr(module, "attn_logit_softcapping", None) is not None)
        remarks = ["in training, dropout takes torch's slower path"] if module.attention_dropout else []
        return part, traits + ("huge_head",) * (module.head_dim > 256), remarks
    if part == "loss":
        reason = head.head_obstacle(model) if options.fused_linear_cross_entropy else "switched off"
        return (
            ("cross_entropy", (), [f"not fused with the head: {reason}"])
            if reason
            else ("linear_cross_entropy", (), [])
        )
    return part, (), []
