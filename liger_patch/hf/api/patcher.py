"""`patch` and `unpatch`, for one model and for every model in the process."""

import gc
from typing import Any, TypeVar, overload

from torch import nn
from transformers import PreTrainedModel
from transformers.utils import is_liger_kernel_available

from liger_patch import registry
from liger_patch.hf.compat import hub_kernels, liger_kernel
from liger_patch.hf.compat.interception import Interception
from liger_patch.hf.compat.trainer_flag import TrainerFlag
from liger_patch.hf.families import Family, decoder_of, find_models, is_supported
from liger_patch.hf.install import parts, probe, swap, tower, verification
from liger_patch.hf.install.verification import Verdict
from liger_patch.hf.options import TOWER_PARTS, Options, parse
from liger_patch.hf.plan import forecast, fp8
from liger_patch.hf.plan import tower as tower_plan
from liger_patch.hf.plan.decisions import CONSEQUENCES, Severity
from liger_patch.hf.plan.placement import Placement, place_all
from liger_patch.hf.plan.state import Record, record_of
from liger_patch.hf.read.experts import router_of
from liger_patch.hf.towers import find_towers
from liger_patch.log import warn_once

Model = TypeVar("Model", bound=nn.Module)

_process_wide: dict[Family | None, Options] = {}  # None stands for every family; the latest entry wins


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
    records = {each: record for each in _living() if (record := record_of(each))}
    _undo([each for each, record in records.items() if record.process_wide and _process_wide])
    _process_wide.clear()
    _after_building.remove()
    if not any(map(record_of, records)):
        _trainer_flag.give_back()
    return None


def patch_process(family: Family | None, options: Options) -> None:
    """Patch the models of a family, or of all, that exist, and each later one as it is built.

    One that was patched singly stays as it is.
    """
    living = [model for model in _living() if _covers(family, model)]
    single = {model for model in living if (record := record_of(model)) and not record.process_wide}
    apply([find_models(model)[0] for model in _outermost(living) if model not in single], options, process_wide=True)
    _process_wide.pop(family, None)
    _process_wide[family] = options
    _after_building.install()


def patch_by_default(options: Options) -> None:
    """Patch every later model that the program's own one-liners do not cover."""
    own = dict(_process_wide)
    _process_wide.clear()
    _process_wide.update({None: options} | own)
    _after_building.install()
    _trainer_flag.take_over()


def _post_init(stock: Any, model: Any) -> None:
    stock(model)
    if covering := [options for family, options in _process_wide.items() if _covers(family, model)]:
        apply(find_models(model), covering[-1], process_wide=True)


_after_building = Interception(_post_init, "post_init", PreTrainedModel)


def _covers(family: Family | None, model: Any) -> bool:
    return (is_supported(model) if family is None else family.includes(model)) and not probe.is_probe(model)


def apply(models: list[tuple[Any, Family]], options: Options, process_wide: bool = False) -> None:
    registry.backend()  # a misspelt one should stop the run now, not at its first step
    planned = [_checked_and_placed(model, family, options) for model, family in models]
    with swap.all_or_nothing(model for model, _ in models):
        for (model, family), (verdict, placements) in zip(models, planned, strict=True):
            lenient, losses = _lenient(model), _losses(model, options, placements)
            parts.remove(model)
            record = Record(options, process_wide, tuple(verdict.failed.items()), lenient)
            parts.install(model, family, record, placements, verdict.mask_positions)
            if found := find_towers(model):
                tower.install(found[0], placements)
            losses |= dict.fromkeys(fp8.at_patching(model) if options.fp8 else (), "fp8")
            every = losses | _losses_in_calls(model) if options.strict else {}
            if refused := [loss for loss, part in every.items() if part not in lenient]:
                raise RuntimeError(f"strict=True, but {'; '.join(refused)}")
            for loss in losses:
                warn_once(loss)
    _trainer_flag.take_over()


def _lenient(model: Any) -> tuple[str, ...]:
    """The parts that came after 0.4.0. A strict program that ran without them must not stop for their lack."""
    late = model.config.model_type.startswith("gemma4") or any(map(router_of, getattr(decoder_of(model), "layers", ())))
    return (*TOWER_PARTS, *["layer"] * late)


def _checked_and_placed(model: Any, family: Family, options: Options) -> tuple[Verdict, dict[str, Placement]]:
    verdict = verification.verdict(model.config, family, options)
    placements = place_all(model, family, options, verdict.failed)
    if found := find_towers(model):
        towers, row = found
        failed = tower.failures(towers[0].config, row, tower_plan.parts_of(towers, row, options.tower_parts))
        verdict = verdict._replace(failed=verdict.failed | failed)
        placements |= tower_plan.place_all(towers, row, options.tower_parts, failed)
    return verdict, placements


def _losses(model: Any, options: Options, placements: dict[str, Placement]) -> dict[str, str]:
    """Each with its part."""
    if options.attention_normalizer != "softmax" and (refusals := placements["attention"].refusals):
        raise RuntimeError(f"attention_normalizer={options.attention_normalizer!r} cannot be applied: {refusals[0]}")
    if liger_kernel.is_applied(model):
        names = ", ".join(part for part, each in placements.items() if each.refusals)
        return {liger_kernel.EXPLANATION + (f" (left alone: {names})" if names else ""): ""}
    return {f"{part} is left alone: {why}": part for part, each in placements.items() for why in each.refusals}


def _losses_in_calls(model: Any) -> dict[str, str]:
    """What is certain already. The rest, such as a dtype that autocast may yet mend, is left to the call."""
    decisions = forecast.of_modules(model, model.training).decisions
    found = [(part, each) for part in decisions for each in decisions[part].values() if each]
    return {f"{CONSEQUENCES[part]}, as {each}": part for part, each in found if each.severity == Severity.STRICT}


def _undo(models: list[Any]) -> None:
    with swap.all_or_nothing(models):
        for model in models:
            parts.remove(model)
            hub_kernels.put_back(model)


def _living() -> list[Any]:
    gc.collect()
    # By type, since `isinstance` would wake every lazy proxy in the process.
    return [each for each in gc.get_objects() if issubclass(type(each), PreTrainedModel)]


def _outermost(models: list[Any]) -> list[Any]:
    inner = {module for model in models for module in model.modules() if module is not model}
    return [model for model in models if model not in inner]


def _flag_means_us(model: Any) -> bool:
    """In a patched process, a model that we cannot serve is still Liger-Kernel's, if that is installed."""
    modules = list(model.modules())
    if any(map(record_of, modules)):
        return True
    return bool(_process_wide) and (any(map(is_supported, modules)) or not is_liger_kernel_available())


def _honour_flag(root: Any, config: dict[str, Any]) -> None:
    """`liger_kernel_config` changes the options that it names, and the model keeps its others."""
    models = [model for model in root.modules() if is_supported(model)]
    if not models:
        warn_once(f"use_liger_kernel=True does nothing, as {type(root).__name__} is not supported")
    for model in _outermost(models):
        record = record_of(model)
        options = parse((vars(record.options) if record else {}) | liger_kernel.options_in(config, model))
        if record is None or options != record.options:
            apply(find_models(model), options, process_wide=record is None or record.process_wide)


_trainer_flag = TrainerFlag(_flag_means_us, _honour_flag)
swap.AT_UNPICKLING.append(_trainer_flag.take_over)
