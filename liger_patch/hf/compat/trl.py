"""What TRL's trainers do to a model, and which of them is calling."""

import inspect
import sys
from typing import Any

from liger_patch.hf.compat.provenance import home_of

OUR_WRAPPER = "liger_patch.hf.modules.trl"


def is_head(forward: Any) -> bool:
    """Whether `add_fused_lm_head` made this `forward`. It reads the decoder's output where there is a label."""
    return home_of(forward) == "trl.trainer.utils" and "fused_lm_head" in (forward.__kwdefaults__ or ())


def has_head(model: Any) -> bool:
    forward = vars(model).get("forward")
    while forward is not None and not home_of(forward).startswith("trl."):
        forward = getattr(forward, "__wrapped__", None)
    return forward is not None


def behind_head(forward: Any) -> Any:
    """The `forward` to which the head hands on every call that does not ask for it."""
    while inspect.isroutine(forward) and home_of(forward).startswith(("trl.", OUR_WRAPPER)):
        names = inspect.getclosurevars(forward).nonlocals
        if (inner := names.get("original_forward") or names.get("trls_forward")) is None:
            break
        forward = inner
    return forward


def caller() -> tuple[Any, str]:
    """The trainer whose method is running, and that method's name. TRL tells a model neither."""
    frame: Any = sys._getframe()
    while frame is not None:
        home = frame.f_globals.get("__name__", "")
        if home.startswith("trl.trainer.") and home.endswith("_trainer") and "self" in frame.f_code.co_varnames:
            return frame.f_locals["self"], frame.f_code.co_name
        frame = frame.f_back
    return None, ""


def distilling_trainer() -> Any:
    """The trainer that calls the decoder itself, and masks the padding out of its loss."""
    if "trl.trainer.distillation_trainer" not in sys.modules:
        return None
    trainer, method = caller()
    distils = hasattr(trainer, "teacher_models") or hasattr(trainer, "teacher_model")  # TRL 1.15 has one teacher
    return trainer if method == "_get_last_hidden_state" and distils else None


def other_models(trainer: Any) -> dict[str, Any]:
    teachers = {f"teacher_models[{key!r}]": each for key, each in getattr(trainer, "teacher_models", {}).items()}
    models = {name: getattr(trainer, name, None) for name in ("ref_model", "teacher_model")} | teachers
    return {name: each for name, each in models.items() if each is not None}
