"""What ran each part of a model in its last call or, before any, what would run it in training."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from liger_patch import registry
from liger_patch.engine.call import on_kernels
from liger_patch.engine.memory.saving import Held
from liger_patch.hf.compat import liger_kernel
from liger_patch.hf.compat.classes import is_attached, runs_ours
from liger_patch.hf.families import Family, decoder_of, find_models
from liger_patch.hf.options import PARTS, TOWER_PARTS, Options
from liger_patch.hf.plan import forecast, fp8, generate, loss, memory, recurrence, single_ops, tower
from liger_patch.hf.plan.decisions import Fallback, Plan, expected
from liger_patch.hf.plan.layer import NO_KERNELS
from liger_patch.hf.plan.placement import Placement, parts_of, place_all
from liger_patch.hf.plan.state import record_of, state_of
from liger_patch.hf.read.adapters import is_any_lora
from liger_patch.hf.read.attention import attentions_of, dropout_of
from liger_patch.hf.read.delta import has_huge_heads
from liger_patch.hf.read.mlp import activation_of
from liger_patch.hf.towers import Tower, find_towers
from liger_patch.ops.internal import largest_head

_OPS = {"router": "softmax", "delta_rule": "gated_delta_rule", "decay_gate": "softplus_gate", "gated_norm": "rms_norm"}
_OPS |= {"tower_rope": "rope", "tower_attn": "attention"}
# The parts that are decided at each call, and what it means if a call did not come to decide one.
_UNDECIDED = {
    "attention": expected("the call did not reach it, or it was compiled"),
    "layer": expected("the call did not reach it, or it was compiled"),
    "padding_free": expected("the call did not reach the decoder"),
    "loss": loss.NOT_ASKED,
}


@dataclass(frozen=True)
class Entry:
    model: str
    part: str
    modules: int  # how many run on `op`
    op: str | None
    implementation: str | None
    notes: tuple[str, ...]  # what was left alone or passed over, why, and what helps

    def __str__(self) -> str:
        runs = f"{self.implementation} {self.op} x{self.modules}" if self.modules else "left alone"
        return f"{self.part:<12} {runs}" + (f": {'; '.join(self.notes)}" if self.notes else "")


@dataclass(frozen=True)
class Report:
    entries: tuple[Entry, ...]
    real_tokens: int | None = None  # of the last call; None before any, or if its mask does not tell them
    computed_tokens: int | None = None  # with kept padding and a CUDA graph's filling, and a shared prefix once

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
            lines.append(f"  {entry}")
        if self.computed_tokens is not None:
            real = "" if self.real_tokens is None else f"{self.real_tokens} real tokens, "
            lines.append(f"The last call had {real}{self.computed_tokens} computed tokens.")
        return "\n".join(lines)

    __repr__ = __str__


def report(model: nn.Module) -> Report:
    """For each part: which implementation ran it in the last call, or why it was left alone. Print it."""
    models = find_models(model)
    last = _last_call(models[0][0]) or Plan()
    real = None if last.real_tokens is None else int(last.real_tokens)
    return Report(tuple(entry for pair in models for entry in _entries(*pair)), real, last.computed_tokens)


def _last_call(model: Any) -> Plan | None:
    return getattr(vars(decoder_of(model)).get("_liger_state"), "last", None)


def _entries(model: Any, family: Family) -> list[Entry]:
    title = f"{type(model).__name__} on {model.device}, {model.dtype}"
    if (record := record_of(model)) is None:
        return [Entry(title, part, 0, None, None, ("the model is not patched",)) for part in parts_of(family, PARTS)]
    placements = place_all(model, family, record.options, dict(record.failed))
    describer = _Describer(model, title, record.options)
    entries = {part: describer.entry(part, placements.get(part)) for part in parts_of(family, PARTS)}
    if towers := find_towers(model):
        placements |= tower.place_all(*towers, record.options.tower_parts, dict(record.failed))
        entries |= {x: describer.entry(x, placements.get(x)) for x in tower.parts_of(*towers, TOWER_PARTS)}
    elif getattr(model.config, "vision_config", None) is not None:
        entries["tower_attn"] = Entry(title, "tower_attn", 0, None, None, ("this family's towers stay stock",))
    if liger_kernel.is_applied(model):  # any other reason is likely a symptom of that
        entries |= {part: replace(entries[part], notes=(liger_kernel.REASON,)) for part in placements}
    found = list(entries.values())
    if (last := describer.last) and "shared_prefix" in last.decisions:  # its rows had one
        fallback = last.decisions["shared_prefix"][None]
        running = replace(entries["attention"], part="shared_prefix", modules=1, notes=())
        found.append(Entry(title, "shared_prefix", 0, None, None, (str(fallback),)) if fallback else running)
    if adapted := sum(map(is_any_lora, model.modules())):
        found.append(describer.lora(adapted, entries["layer"]))
    if about_memory := describer.activation_memory(entries["layer"]):
        found.append(about_memory)
    if record.options.fp8:
        linears, notes = fp8.summary(model, describer.call)
        op, implementation = ("scaled matmul", "torch") if linears else (None, None)
        found.append(Entry(title, "fp8", linears, op, implementation, tuple(notes)))
    if "_liger_generates" in vars(model) and placements.get("layer", Placement()).modules:
        found.append(describer.generate())
    return found


class _Describer:
    """A part counts as running only if the last call ran it, and nothing about the modules has since ruled it out."""

    def __init__(self, model: Any, title: str, options: Options) -> None:
        self.model, self.title, self.options = model, title, options
        self.now, self.last = forecast.of_modules(model), _last_call(model)
        self.call = self.last or forecast.of_training(model)
        self.on_kernels = on_kernels(model.device, model.dtype)

    def entry(self, part: str, placement: Placement | None) -> Entry:
        placement = placement or Placement([], ["switched off"])
        ready = [each for each in placement.modules if is_attached(each) and (part == "loss" or runs_ours(each))]
        stale = ["it came or changed after patching; patch again"] * (len(placement.modules) - len(ready))
        fallbacks = self._tower_fallbacks(ready) if part == "tower_attn" else self._fallbacks(part, len(ready))
        running, reasons = len(ready) - len(fallbacks), Counter([*placement.refusals, *stale, *map(str, fallbacks)])
        notes = [f"{n} left alone, as {why}" if running else why for why, n in reasons.items()]
        if not running:
            return Entry(self.title, part, 0, None, None, tuple(notes or [placement.lacking or "the model has none"]))
        if part == "layer":
            implementation = "triton" if self.on_kernels else "torch"
            return Entry(self.title, part, running, "decoder layer", implementation, (*notes, *self._layer_remarks()))
        if part == "patch_embed":
            return Entry(self.title, part, running, "linear", "torch", tuple(notes))
        op, traits, remarks = self._op(part, ready[0])
        largest = largest_head(self.model.dtype)
        if part == "attention" and 0 < (wide := sum(each.head_dim > largest for each in ready)) < len(ready):
            remarks.append(f"{wide} with heads over {largest} run on torch")
        if part == "tower_attn" and _has_replayed_its_tower(self.model):
            remarks.append("the frozen blocks on CUDA graphs")
        choice = registry.explain(op, self.model.device, self.model.dtype, traits)
        if "triton" in choice.passed_over:
            remarks.append(f"triton {choice.passed_over['triton']}")
        return Entry(self.title, part, running, op, choice.name, (*notes, *remarks))

    def lora(self, adapted: int, layer: Entry) -> Entry:
        """Adapters are fused with their layer or not at all."""
        counts = [sum(plan.adapters.values()) for plan in (self.call, self.now)]
        fused = min(counts) if layer.implementation == "triton" else 0
        rest = f"{adapted - fused} are inactive, or run through PEFT as they are outside a fused layer"
        op, implementation = ("decoder layer", "triton") if fused else (None, None)
        return Entry(self.title, "lora", fused, op, implementation, (rest,) * (adapted > fused))

    def activation_memory(self, layer: Entry) -> Entry | None:
        """None if the option is off, and would not help."""
        setting, decoder = self.options.activation_memory, decoder_of(self.model)
        entry, is_fused = Entry(self.title, memory.PART, 0, None, None, ()), layer.implementation == "triton"
        if setting is None:
            unused = memory.unused_bytes(decoder, self.model.device) / 2**30 if is_fused else 0
            hint = (
                f"checkpointing recomputes every layer with {unused:.1f} GiB free; activation_memory='auto' uses them"
            )
            return replace(entry, notes=(hint,)) if unused >= 1 else None
        fallback = self.call.decisions.get(memory.PART, {}).get(None) if is_fused else "it takes the fused layer"
        held = state_of(decoder).held if is_fused and self.last else None
        if fallback or held is None or not held.layers:
            return replace(entry, notes=(str(fallback or "it is decided in each call that trains"),))
        modules, op = held.whole + held.attention + held.offloaded, "offload" if setting == "offload" else "keep"
        running = replace(entry, modules=modules, op=op, implementation="torch") if modules else entry
        return replace(running, notes=(_about(held, op),))

    def generate(self) -> Entry:
        found = generate.of_model(self.model)
        fallback = found if isinstance(found, Fallback) else self.call.decisions.get("generate", {}).get(None)
        if fallback and fallback is not NO_KERNELS:
            return Entry(self.title, "generate", 0, None, None, (str(fallback),))
        implementation, loop = ("triton", "in our loop") if self.on_kernels else ("torch", "in transformers' loop")
        return Entry(self.title, "generate", 1, "decoding step", implementation, (loop,))

    def _fallbacks(self, part: str, modules: int) -> list[Fallback]:
        """One for each of the part's modules that does not run it."""
        if part == "delta_rule":  # plain torch shows in the entry's implementation
            return [x for x in self.call.decisions.get(part, {}).values() if x and x is not recurrence.NOT_ON_TRITON]
        if part not in _UNDECIDED or (part == "attention" and self.options.attention_normalizer != "softmax"):
            return []
        now = list(filter(None, self.now.decisions.get(part, {}).values()))
        # Plain torch runs no fused layer whatever the call, and the entry's implementation says so.
        if (part == "layer" and not self.on_kernels) or (part == "attention" and self.call.compiled):
            return now[:modules]
        decisions = self.call.decisions.get(part, {})
        found = [decisions[None]] * modules if None in decisions else list(decisions.values())
        found += [_UNDECIDED[part]] * (modules - len(found))
        return max(now, list(filter(None, found)), key=len)[:modules]

    def _tower_fallbacks(self, modules: list[Any]) -> list[Fallback]:
        """By the tower's own last call, since a call of the model may have no images."""
        if (found := find_towers(self.model)) is None:
            return []
        decided = [_in_tower(owner, found[1], x) for owner in found[0] for x in owner.modules() if x in modules]
        return list(filter(None, decided))

    def _layer_remarks(self) -> list[str]:
        if not self.on_kernels:
            return [f"op by op, as {NO_KERNELS}"]
        if "graphs" not in self.call.decisions:
            return []
        fallback = self.call.decisions["graphs"][None]
        return [f"without CUDA graphs, as {fallback}" if fallback else "on CUDA graphs"]

    def _op(self, part: str, module: Any) -> tuple[str, tuple[str, ...], list[str]]:
        """The op that `module` calls for `part`, the traits of that call, and any remarks."""
        options = self.options
        if part == "experts" and hasattr(module, "_apply_gate"):  # not Llama 4's
            return part, (), []
        if part in ("mlp", "experts"):
            return "geglu" if not single_ops.of_mlp(module) and activation_of(module) != "silu" else "swiglu", (), []
        if part == "softmax":
            return options.attention_normalizer, (), ["where the scores are formed, as for output_attentions"]
        if part == "padding_free":
            when = "" if options.padding_free == "always" else "with labels and gradients, and "
            remarks = [] if self.last else [f"in calls {when}without a cache"]
            if options.padding_free is True and not hasattr(self.model, "lm_head") and self.model is module:
                remarks = [] if self.last else ["with padding_free='always', as a backbone is given no labels"]
            mixers = [("attention", each) for each in attentions_of(module)]
            return *self._op(*mixers[0] if mixers else ("delta_rule", module.layers[0].linear_attn))[:2], remarks
        if part == "delta_rule":
            return _OPS[part], ("huge_head",) * has_huge_heads(module), []
        if part == "attention":
            if options.attention_normalizer != "softmax":
                return options.attention_normalizer, (), ["the scores are formed"]
            traits = ("softcap",) * (module._liger_caps and module.attn_logit_softcapping is not None)
            traits += ("sinks",) * hasattr(module, "sinks")
            traits += ("huge_head",) * (module.head_dim > largest_head(self.model.dtype))
            return part, traits, ["in training, dropout takes torch's slower path"] if dropout_of(module) else []
        if part == "loss":
            found = [plan.decisions.get("head", {}).get(None) for plan in (self.now, self.call)]
            reason = (found[0] or found[1]) if options.fused_linear_cross_entropy else "switched off"
            return (
                ("cross_entropy", (), [f"not fused with the head: {reason}"])
                if reason
                else ("linear_cross_entropy", (), [])
            )
        return _OPS.get(part, part), (), []


def _about(held: Held, op: str) -> str:
    size = f"{held.nbytes / 2**30:.2f} GiB"
    if op == "offload":
        return f"the inputs of {held.offloaded} of {held.layers} layers went to the host, {size}"
    return f"kept {held.whole} of {held.layers} layers whole and attention's outputs of {held.attention} more, {size}"


def _has_replayed_its_tower(model: Any) -> bool:
    towers = found[0] if (found := find_towers(model)) else ()
    return any((last := state_of(each).last) and last.replayed_blocks for each in towers)


def _in_tower(owner: Any, row: Tower, module: Any) -> Fallback | None:
    if not runs_ours(owner):
        return Fallback("the tower changed after patching", "patch again")
    if (last := state_of(owner).last) is not None:
        decided = last.decisions.get("tower_attn", {})
        return decided.get(None) or decided.get(id(module), _UNDECIDED["attention"])
    return tower.of_call(owner.config, {}) or tower.of_attention(module, row, owner.device, owner.dtype, None)
