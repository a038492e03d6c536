"""The check that comes before any replacement: a tiny model of the same kind must give the same results with it.

A transformers release, or another plugin, that changes the maths then costs speed and not correctness.
"""

import contextlib
import dataclasses
import inspect
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_patch import log, registry
from liger_patch.hf.compat import sharding
from liger_patch.hf.compat.provenance import CodeGuard, callees, is_foreign, undecorated
from liger_patch.hf.families import Family
from liger_patch.hf.install import parts, probe, vocabulary
from liger_patch.hf.modules.delta import REPLACED
from liger_patch.hf.options import LAYER_PARTS, Options
from liger_patch.hf.plan import placement
from liger_patch.hf.plan.state import Record

TOLERANCE = 1e-4  # of a tensor's norm; fp32 rounding stays a hundred times lower
_NEEDS = {
    "layer": (*LAYER_PARTS, "delta_rule", "decay_gate", "gated_norm"),
    "padding_free": ("attention", "delta_rule"),
}


class Verdict(NamedTuple):
    failed: dict[str, str]  # the parts that must be left alone, each with its reason
    mask_positions: tuple[str, ...] = ()  # as `probe.mask_positions` found


_verdicts: dict[Hashable, Verdict] = {}


def verdict(config: Any, family: Family, options: Options) -> Verdict:
    # The check also makes calls that fall back, and FP8 is meant to round differently.
    options = dataclasses.replace(options, strict=False, activation_memory=None, fp8=False)
    # Sparsemax is meant to change the results, so its wiring is checked with softmax in its place.
    if options.attention_normalizer != "softmax":
        options = dataclasses.replace(options, attention_normalizer="softmax", attention=True, softmax=True)
    wanted = tuple(part for part in placement.parts_of(family, options.parts) if not placement.of_family(family, part))
    try:
        tiny = probe.shrunk(config, family)
    except Exception as error:
        reason = f"no tiny model can be made from its config: {type(error).__name__}: {error}"
        return Verdict(dict.fromkeys(wanted, reason))
    classes = [
        family.cls("Model"),
        *(x for part in wanted if part != "padding_free" for x in placement.classes(family, part)),
    ]
    key = (repr(vars(tiny)), tuple(CodeGuard(cls).key for cls in classes), options, family)
    if key not in _verdicts:
        with isolated():
            # Two runs clear them all, nearly always: the fused layer would hide the parts that it stands in for.
            # Only if one fails is each part tried alone.
            groups = {wanted, tuple(part for part in wanted if part != "layer")}
            alone = wanted if any(_fault(tiny, family, options, group) for group in groups) else ()
            faults: dict[str, str | None] = {}
            for part in sorted(alone, key=_NEEDS.__contains__):
                needed = [each for each in _NEEDS.get(part, ()) if each in wanted]
                missing = next((f"it needs {each}" for each in needed if faults[each]), None)
                faults[part] = missing or _fault(tiny, family, options, (*needed, part))
            together = dict.fromkeys(alone, "together, the replacements differ from the stock model")
            failed = {part: fault for part, fault in faults.items() if fault} or together
            usable = "attention" in wanted and "attention" not in failed
            _verdicts[key] = Verdict(failed, probe.mask_positions(probe.build(tiny, family)) if usable else ())
    return _verdicts[key]


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Plain torch on the CPU, whatever the caller has switched on."""
    with (
        sharding.outside_zero_init(),
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        registry.references_only(),
        log.quiet(),
    ):
        yield


def difference(actual: list[Tensor], expected: list[Tensor]) -> str | None:
    floor = 1e-2 * min(value.norm() for value in expected[:2])  # for gradients that are zero but for rounding
    share = torch.stack([(a - e).norm() / (e.norm() + floor) for a, e in zip(actual, expected, strict=True)]).max()
    return None if share <= TOLERANCE else f"on a tiny model it differs from the stock one by {share:.1e}"


def _fault(config: Any, family: Family, options: Options, names: tuple[str, ...]) -> str | None:
    try:
        model = probe.build(config, family)
        expected = probe.results(model, family.is_added)
    except Exception as error:
        return f"it cannot be checked, as the stock model fails at a tiny size with {type(error).__name__}: {error}"
    try:
        placements = {part: placement.place(model, family, part) for part in names}
        parts.install(model, family, Record(options, False), placements, ("text",))
        actual = probe.results(model, family.is_added)
    except Exception as error:
        return f"the check against the stock model raised {type(error).__name__}: {error}"
    if fault := difference(actual, expected):
        return fault
    return next(filter(None, (_foreign_code(family, part) or vocabulary.unknown(family, part) for part in names)), None)


def _foreign_code(family: Family, part: str) -> str | None:
    """A user's code in transformers' module may act on some instances alone, which no tiny model shows."""
    classes = () if part in ("loss", "padding_free") else placement.classes(family, part)
    for cls in (*classes, *([family.cls("Model")] if part == "attention" else ())):
        code = {f"{cls.__name__}.forward": cls.forward}
        names = {"rope": [family.rotary_function], "attention": ["eager_attention_forward"], "delta_rule": REPLACED}
        for replaced in names.get(part, ()):
            if function := callees(cls.forward).get(replaced):
                code |= {replaced: function} | (callees(function) if inspect.isfunction(undecorated(function)) else {})
        for name, function in code.items():
            if cls.__module__.startswith("transformers.") and not isinstance(function, type) and is_foreign(function):
                return f"{name} has been replaced"
    return None
