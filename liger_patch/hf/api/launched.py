"""The process-wide patch of `liger-patch run`, which tells the command about each model that the program builds."""

import sys
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from liger_patch.hf.api import patcher
from liger_patch.hf.compat.classes import is_attached
from liger_patch.hf.compat.interception import Interception
from liger_patch.hf.install import probe
from liger_patch.hf.options import parse
from liger_patch.hf.plan.state import record_of


def start(options: dict[str, Any], tell: Callable[[str, str], None]) -> None:
    """`tell` gets the name of a model's class, and whether it is "patched", "untouched" or "unsupported"."""

    def post_init(stock: Any, model: Any) -> None:
        stock(model)
        if not probe.is_probe(model) and not _is_a_part(model):
            patched = next((each for each in model.modules() if record_of(each)), model)
            within = "" if patched is model else f"{type(patched).__name__} within "
            outcome = "patched" if any(map(is_attached, model.modules())) else "untouched"
            tell(within + type(model).__name__, outcome if record_of(patched) else "unsupported")

    patcher.patch_by_default(parse(options))
    Interception(post_init, "post_init", PreTrainedModel).install()


def _is_a_part(model: Any) -> bool:
    """Whether another model's constructor is building it."""
    frame: Any = sys._getframe()
    while (frame := frame.f_back) is not None:
        builder = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(builder, PreTrainedModel) and builder is not model:
            return True
    return False
