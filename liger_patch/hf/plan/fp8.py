"""What `fp8=True` comes to in a model: which linears run in FP8, and why the others do not."""

from collections import Counter
from typing import Any

from liger_patch.engine.call import on_kernels
from liger_patch.engine.linear import FP8Group
from liger_patch.engine.linear.fp8 import require_fp8
from liger_patch.hf.families import decoder_of
from liger_patch.hf.plan.decisions import Fallback, Plan, expected
from liger_patch.hf.plan.state import state_of

ON_A_CACHE = expected("the call had a cache and no gradients, as decoding does", "pass use_cache=False")
_NO_LAYER = "it needs the fused layer"


def at_patching(model: Any) -> list[str]:
    """Raises on a GPU without FP8. Returns what is lost for certain."""
    for device in {each.device for each in model.parameters()}:
        require_fp8(device)
    return [] if _readings(model) else [f"fp8 is left alone: {_NO_LAYER}"]


def summary(model: Any, call: Plan) -> tuple[int, list[str]]:
    """How many linears the `call` ran in FP8, and notes on the rest."""
    if not (readings := _readings(model)):
        return 0, [_NO_LAYER]
    if not on_kernels(model.device, model.dtype):
        return 0, [f"{_NO_LAYER}, which on a CPU takes LIGER_PATCH_BACKEND=interpret"]
    if "fp8" in call.decisions:
        return 0, [str(call.decisions["fp8"][None])]
    decided = call.decisions.get("layer", {})
    fused = [
        reading
        for module, reading in readings.items()
        if not isinstance(reading, Fallback) and decided.get(id(module), True) is None
    ]
    groups = [group for each in fused for step in each.layer.steps for group in step.block.groups]
    count = sum(len(group.linears) for group in groups if isinstance(group, FP8Group))
    notes = [f"{n} left alone, as {why}" for why, n in Counter(x for each in fused for x in each.not_in_fp8).items()]
    notes += [f"{len(readings) - len(fused)} layers left alone, as {_NO_LAYER}"] * (len(fused) < len(readings))
    notes += ["routers and stacked experts keep their dtype"] * any(each.has_experts for each in fused)
    return count, notes + ["emulated"] * (model.device.type == "cpu")


def _readings(model: Any) -> dict[Any, Any]:
    decoder = decoder_of(model)
    return state_of(decoder).structure(decoder).layers if "_liger_state" in vars(decoder) else {}
