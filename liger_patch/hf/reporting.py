"""What runs each part of a model, as things stand when it is asked."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from liger_patch import registry
from liger_patch.hf import (
    decoder_layer,
    generation,
    head,
    layers,
    liger_kernel,
    lora,
    masks,
    padding_free,
    parts,
    patcher,
    sharding,
)
from liger_patch.hf.attachment import is_attached, runs_ours
from liger_patch.hf.attention import dropout_of
from liger_patch.hf.families import Family, find_models
from liger_patch.hf.options import PARTS, Options
from liger_patch.hf.parts import Placement, decoders
from liger_patch.ops._attention import LARGEST_HEAD
from liger_patch.ops._decoder_layer import on_kernels

_OPS = {"router": "softmax", "decay_gate": "softplus_gate", "gated_norm": "rms_norm"}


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
        for entry in self.entries:
            if entry.part == part:
                return entry
        raise KeyError(f"this report has no part {part!r}; it has {', '.join(each.part for each in self.entries)}")

    def __str__(self) -> str:
        lines = []
        for entry in self.entries:
            if entry.part == PARTS[0]:
                lines.append(entry.model)
            runs = f"{entry.implementation} {entry.op} x{entry.modules}" if entry.modules else "left alone"
            lines.append(f"  {entry.part:<12} {runs}" + (f": {'; '.join(entry.notes)}" if entry.notes else ""))
        return "\n".join(lines)

    __repr__ = __str__


def report(model: nn.Module) -> Report:
    """For each part: which implementation runs it, or why it was left alone. Print it."""
    models = find_models(sharding.as_gathered(model))
    return Report(tuple(entry for each, family in models for entry in _entries(each, family)))


def _entries(model: Any, family: Family) -> list[Entry]:
    title = f"{type(model).__name__} on {model.device}, {model.dtype}"
    if (record := patcher.record_of(model)) is None:
        return [Entry(title, part, 0, None, None, ("the model is not patched",)) for part in parts.of(family, PARTS)]
    placements = patcher.plan(model, family, record.options, dict(record.failed))
    entries = {
        part: _entry(model, family, record.options, title, part, placements.get(part))
        for part in parts.of(family, PARTS)
    }
    if liger_kernel.is_applied(model):  # any other reason is likely a symptom of that
        entries |= {part: replace(entries[part], notes=(liger_kernel.REASON,)) for part in placements}
    adapted = sum(map(lora.is_lora, model.modules()))
    found = [*entries.values(), *([_lora_entry(model, title, adapted, entries["layer"])] if adapted else [])]
    if "_liger_generates" in vars(model) and entries["layer"].modules:
        reason, implementation = generation.obstacle(model), entries["layer"].implementation
        loop = "in our loop" if implementation == "triton" else "in transformers' loop"
        found.append(
            Entry(title, "generate", 0, None, None, (reason,))
            if reason
            else Entry(title, "generate", 1, "decoding step", implementation, (loop,))
        )
    return found


def _entry(model: Any, family: Family, options: Options, title: str, part: str, placement: Placement | None) -> Entry:
    placement = placement or Placement([], ["switched off"])
    obstacles = {module: _obstacle(model, family, part, module) for module in placement.modules}
    running = [module for module, reason in obstacles.items() if reason is None]
    refusals = Counter([*placement.refusals, *filter(None, obstacles.values())])
    notes = [f"{n} left alone, as {why}" if running else why for why, n in refusals.items()]
    if not running:
        return Entry(title, part, 0, None, None, tuple(notes or [placement.unfit or "the model has none"]))
    if part == "layer":
        fused = on_kernels(model.device, model.dtype)
        notes.append(
            "in calls without a cache or without gradients"
            if fused
            else "op by op, as the parts above are not all Triton's"
        )
        return Entry(title, part, len(running), "decoder layer", "triton" if fused else "torch", tuple(notes))
    op, traits, remarks = _call(model, part, running[0], options)
    if part == "attention" and 0 < (wide := sum(each.head_dim > LARGEST_HEAD for each in running)) < len(running):
        remarks.append(f"{wide} with heads over {LARGEST_HEAD} run on torch")
    choice = registry.explain(op, model.device, model.dtype, traits)
    if "triton" in choice.passed_over:
        remarks.append(f"triton {choice.passed_over['triton']}")
    return Entry(title, part, len(running), op, choice.name, (*notes, *remarks))


def _obstacle(model: Any, family: Family, part: str, module: Any) -> str | None:
    """What keeps a module that was patched from running `part` now."""
    if not is_attached(module):
        return "it came after patching; patch again"
    if part != "loss" and not runs_ours(module):
        return "its code changed after patching; patch again"
    if part in ("attention", "layer", "padding_free") and (reason := _mask_obstacle(model, family)):
        return reason
    if part == "layer":
        return found if isinstance(found := decoder_layer.read(module), str) else None
    return padding_free.obstacle(module) if part == "padding_free" else None


def _lora_entry(model: Any, title: str, adapted: int, layer: Entry) -> Entry:
    """Adapters are fused with their layer or not at all."""
    found = [decoder_layer.read(module) for module in model.modules() if hasattr(type(module), "_liger_lora")]
    fused = sum(sum(map(bool, each[1].adapters)) for each in found if not isinstance(each, str))
    fused = fused if layer.implementation == "triton" else 0
    notes = [f"{adapted - fused} are inactive, or run through PEFT as they are outside a fused layer"] * (
        adapted > fused
    )
    if not fused:
        return Entry(title, "lora", 0, None, None, tuple(notes or ["the model has none"]))
    return Entry(title, "lora", fused, "decoder layer", "triton", tuple(notes))


def _mask_obstacle(model: Any, family: Family) -> str | None:
    causal = family.model_type != "paligemma"  # which brings a mask of its own to each call
    return next(filter(None, (masks.obstacle(each, causal) for each in decoders(model, family))), None)


def _call(model: Any, part: str, module: Any, options: Options) -> tuple[str, tuple[str, ...], list[str]]:
    """The op that `module` calls for `part`, the traits of that call, and any remarks."""
    if part in ("mlp", "experts"):
        return (
            "geglu" if not layers.mlp_obstacle(module) and layers.activation_of(module) != "silu" else "swiglu",
            (),
            [],
        )
    if part in _OPS:
        return _OPS[part], (), []
    if part == "softmax":
        return options.attention_normalizer, (), ["where the scores are formed, as for output_attentions"]
    if part == "padding_free":
        when = (
            f"in calls {'' if options.padding_free == 'always' else 'with labels and gradients, and '}without a cache"
        )
        return *_call(model, "attention", module.layers[0].self_attn, options)[:2], [when]
    if part == "attention":
        if options.attention_normalizer != "softmax":
            return options.attention_normalizer, (), ["the scores are formed"]
        traits = ("softcap",) * (module._liger_caps and module.attn_logit_softcapping is not None)
        remarks = ["in training, dropout takes torch's slower path"] if dropout_of(module) else []
        traits += ("sinks",) * hasattr(module, "sinks")
        return part, traits + ("huge_head",) * (module.head_dim > LARGEST_HEAD), remarks
    if part == "loss":
        reason = head.head_obstacle(model) if options.fused_linear_cross_entropy else "switched off"
        return (
            ("cross_entropy", (), [f"not fused with the head: {reason}"])
            if reason
            else ("linear_cross_entropy", (), [])
        )
    return part, (), []
