"""Whether attention that is not causal can run on key ranges."""

from typing import Any

from liger_patch.hf.compat.classes import stock_class
from liger_patch.hf.compat.provenance import reads
from liger_patch.hf.plan import attention
from liger_patch.hf.plan.decisions import Fallback


def is_two_way(decoder: Any, structure: Any, arguments: dict[str, Any]) -> bool:
    """Whether the decoder's own masks let a query see ahead.

    Where only its attention modules say that they are not causal, what stock does depends on the batch's padding.
    """
    if structure.is_recurrent or not decoder._liger_any_shape:
        return False
    if attention.of_direction(decoder.config, arguments):
        return True
    setting = "use_bidirectional_attention"
    return bool(structure.causality and getattr(decoder.config, setting, 0)) and reads(
        stock_class(type(decoder)), setting
    )


def of_model(decoder: Any, structure: Any) -> Fallback | None:
    """For an ordinary call on whole sequences."""
    if is_two_way(decoder, structure, {}):
        return None
    return structure.causality or attention.of_direction(decoder.config, {})
