"""`patch` and `unpatch`, for one model and for every model of a family in the process."""

import functools
import gc
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from torch import nn
from transformers import PreTrainedModel

from liger_patch import registry
from liger_patch.hf import head, hub_kernels, liger_kernel, parts, probe, sharding, verification
from liger_patch.hf.attachment import all_or_nothing
from liger_patch.hf.families import Family, find_models
from liger_patch.hf.options import Options, parse
from liger_patch.hf.parts import Placement
from liger_patch.log import warn_once

Model = TypeVar("Model", bound=nn.Module)

_process_wide: dict[Family, Options] = {}


@dataclass(frozen=True)
class Record:
    """Kept on a patched model, as `_liger_patch`."""

    options: Options
    process_wide: bool
    failed: tuple[tuple[str, str], ...] = ()  # the parts that did not pass the check, and why


def patch(model: Model, **options: Any) -> Model:
    """Make a supported model run on our kernels, in place, and return it. A second call replaces the options."""
    apply(find_models(model), parse(options))
    return model


@overload
def unpatch(model: Model) -> Model: ...
@overload
def unpatch(model: None = None) -> None: ...
def unpatch(model: nn.Module | None = None) -> nn.Module | None:
    """Make `model` the stock model again. With no model, undo every one-liner that was called without one."""
    if model is not None:
        _undo([each for each, _ in find_models(model)])
        return model
    living = dict.fromkeys(each for family in _process_wide for each in _living(family))
    _undo([each for each in living if (record := record_of(each)) and record.process_wide])
    while _process_wide:
        base = _process_wide.popitem()[0].cls("PreTrainedModel")
        if vars(base).get("post_init") is _post_init(base):  # two families may share it
            del base.post_init
    return None


def patch_process(family: Family, options: Options) -> None:
    """Patch the family's models that exist, and each later one as it is built. One patched singly stays as it is."""
    living = _living(family)
    single = [model for model in living if (record := record_of(model)) and not record.process_wide]
    skipped = {inner for model in living for inner in model.modules() if inner is not model} | set(single)
    apply([find_models(model)[0] for model in living if model not in skipped], options, process_wide=True)
    base = family.cls("PreTrainedModel")
    _process_wide[family], base.post_init = options, _post_init(base)


@functools.cache
def _post_init(base: Any) -> Any:
    def post_init(self: Any) -> None:
        super(base, self).post_init()
        for family, options in _process_wide.items():
            if family.includes(self) and not probe.is_probe(self):
                apply(find_models(self), options, process_wide=True)

    return post_init


def apply(models: list[tuple[Any, Family]], options: Options, process_wide: bool = False) -> None:
    registry.backend()  # a misspelt one should stop the run now, not at its first step
    failures = [verification.failures(model.config, family, options) for model, family in models]
    plans = [plan(*pair, options, failed) for pair, failed in zip(models, failures, strict=True)]
    for (model, _), placements in zip(models, plans, strict=True):
        _announce(model, options, placements)
    with all_or_nothing(model for model, _ in models):
        for (model, family), failed, placements in zip(models, failures, plans, strict=True):
            _restore(model)
            parts.install(model, family, options, placements)
            for inner in model.modules():
                if isinstance(inner, PreTrainedModel):
                    vars(inner)["_liger_patch"] = Record(options, process_wide, tuple(failed.items()))


def plan(model: Any, family: Family, options: Options, failed: dict[str, str]) -> dict[str, Placement]:
    """`failed` has the parts that did not pass the check, each with its reason."""
    if options.attention_normalizer != "softmax" and "softmax" in failed:
        failed = failed | {"attention": failed["softmax"]}
    return {
        part: Placement([], [failed[part]]) if part in failed else parts.place(model, family, part)
        for part in parts.of(family, options.parts)
    }


def record_of(model: nn.Module) -> Record | None:
    return vars(model).get("_liger_patch")


def _announce(model: Any, options: Options, placements: dict[str, Placement]) -> None:
    if options.attention_normalizer != "softmax" and (refusals := placements["attention"].refusals):
        raise RuntimeError(f"attention_normalizer={options.attention_normalizer!r} cannot be applied: {refusals[0]}")
    losses = [
        f"{part} is left alone: {why}" for part, each in placements.items() for why in dict.fromkeys(each.refusals)
    ]
    if liger_kernel.is_applied(model):
        names = ", ".join(part for part, each in placements.items() if each.refusals)
        losses = [liger_kernel.EXPLANATION + (f" (left alone: {names})" if names else "")]
    if options.strict:
        # A model that is still loading has no weights to judge the head by.
        fusing = options.fused_linear_cross_entropy and placements["loss"].modules and model.device.type != "meta"
        if fusing and (reason := head.head_obstacle(sharding.as_gathered(model))):
            losses.append(f"the loss is not fused with the head: {reason}")
        if losses:
            raise RuntimeError(f"strict=True, but {'; '.join(losses)}")
    for loss in losses:
        warn_once(loss)


def _undo(models: list[Any]) -> None:
    with all_or_nothing(models):
        for model in models:
            _restore(model)
            hub_kernels.put_back(model)


def _restore(model: nn.Module) -> None:
    parts.remove(model)
    for module in model.modules():
        vars(module).pop("_liger_patch", None)


def _living(family: Family) -> list[Any]:
    gc.collect()
    base = family.cls("PreTrainedModel")
    # By type, since `isinstance` would wake every lazy proxy in the process.
    models = [each for each in gc.get_objects() if issubclass(type(each), base)]
    return [model for model in models if family.includes(model) and not probe.is_probe(model)]
