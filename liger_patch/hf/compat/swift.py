"""ms-swift, which wraps the `forward` of every LoRA matrix that it makes."""

import types
from typing import Any

from liger_patch.hf.compat.provenance import home_of

_NAMES = {"hasattr", "weight", "weight0", "device", "to", "forward_origin"}  # all that the wrapper's code refers to


def only_moves_the_input(module: Any) -> bool:
    """Whether `module.forward` is that wrapper around the class's own. It moves the input to the weight's device."""
    own, plain = vars(module).get("forward"), types.MethodType(type(module).forward, module)
    return (
        isinstance(own, types.MethodType)
        and own.__self__ is module
        and (home_of(own), own.__name__) == ("swift.tuners.peft", "keep_device_forward")
        and _NAMES.issuperset(own.__code__.co_names)
        and vars(module).get("forward_origin") == plain
    )
