"""TRL's loss head, which calls the decoder without the labels. We tell the decoder, so that it can drop its padding."""

import contextlib
import functools
import types
from typing import Any

from torch import Tensor

from liger_patch.hf.compat import trl
from liger_patch.hf.families import find_models, path_to_decoder
from liger_patch.hf.modules import loss
from liger_patch.hf.plan import loss as decide
from liger_patch.hf.plan.call import KEYWORD, Call
from liger_patch.hf.plan.state import new_plan, record_of, state_of
from liger_patch.hf.read.inputs import HostInputs, is_matrix, may_wait_for
from liger_patch.log import warn_once


def with_labels_told(model: Any, forward: Any) -> Any:
    """`forward` itself, unless it is TRL's head on `model`."""
    if not (isinstance(forward, types.MethodType) and forward.__self__ is model and trl.is_head(forward)):
        return forward
    trls_forward = forward.__func__

    @functools.wraps(trls_forward)
    def told(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("fused_lm_head") and (call := _call(self, kwargs)):
            kwargs[KEYWORD] = call
        return trls_forward(self, *args, **kwargs)

    return types.MethodType(told, model)


def _call(model: Any, arguments: dict[str, Any]) -> Call | None:
    labels, shifted = arguments.get("labels"), arguments.get("shift_labels")
    given: Tensor | None = labels if shifted is None else shifted
    if not (is_matrix(given) and may_wait_for(given) and record_of(model)):
        return None
    if not decide.is_unobstructed(path := path_to_decoder(model)):
        state_of(path[-1]).labels_hidden = True
        return None
    warn_of_unpatched(trl.caller()[0])
    call, targets = Call(new_plan(model)), loss.targets_of(given, shifted, -100)
    call.inputs, call.ignores_padding = HostInputs.of(arguments, targets), True
    return call


def warn_of_unpatched(trainer: Any) -> None:
    for name, other in trl.other_models(trainer).items():
        with contextlib.suppress(ValueError):  # not of a family that we have
            if not all(record_of(each) for each, _ in find_models(other)):
                warn_once(f"the trainer's {name} is not patched, and runs at stock's speed; call patch(trainer.{name})")
            if name == "ref_model" and _in_fp8(other) != _in_fp8(trainer.model):
                warn_once("only one of the trainer's model and ref_model runs in FP8, so its rounding counts as a "
                          "change of the policy; patch both with the same fp8")  # fmt: skip


def _in_fp8(model: Any) -> bool:
    return any(record.options.fp8 for each, _ in find_models(model) if (record := record_of(each)))
