"""`patch` and `unpatch`, for one model and for every model of a family in the process."""

import functools
import gc
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from torch import nn
from transformers import PreTrainedModel

from liger_patch import registry
from liger_patch.hf import head, hub_kernels, parts, probe, sharding, verification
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
        for each, _ in find_models(model):
            _restore(each)
            hub_kernels.put_back(each)
        return model
    for family in list(_process_wide):
        del _process_wide[family]
        if vars(base := family.cls("PreTrainedModel")).get("post_init") is _post_init(base):  # two may share it
            del base.post_init
        for each in _living(family):
            if (record := record_of(each)) and record.process_wide:
                _restore(each)
                hub_kernels.put_back(each)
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
    # Everything that can fail comes before the first change.
    plans = [plan(model, family, options) for model, family in models]
    for (model, _), placements in zip(models, plans, strict=True):
        _announce(model, options, placements)
    for (model, family), placements in zip(models, plans, strict=True):
        _restore(model)
        parts.install(model, family, options, placements)
        for inner in model.modules():
            if isinstance(inner, PreTrainedModel):
                vars(inner)["_liger_patch"] = Record(options, process_wide)


def plan(model: Any, family: Family, options: Options) -> dict[str, Placement]:
    failed = verification.failures(model.config, family, options)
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
    if options.strict:
        # A model that is still loading has no weights to judge the head by.
        fusing = options.fused_linear_cross_entropy and placements["loss"].modules and model.device.type != "meta"
        if fusing and (reason := head.head_obstacle(sharding.as_gathered(model))):
            losses.append(f"the loss is not fused with the head: {reason}")
        if losses:
            raise RuntimeError(f"strict=True, but {'; '.join(losses)}")
    for loss in losses:
        warn_once(loss)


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
