"""Whether someone has replaced a function in the parts of transformers that we stand in for.

Libraries for packing and for sequence parallelism do. The check is broad: it does not ask whether the function matters.
"""

import functools
import inspect
import re
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from transformers import masking_utils, modeling_flash_attention_utils
from transformers.integrations import flash_attention, flex_attention, sdpa_attention
from transformers.loss import loss_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from liger_patch.hf.compat.provenance import is_foreign

# transformers' plain attention functions, by name, and the modules that each runs through. None is eager.
_ATTENTION: dict[str | None, tuple[ModuleType, ...]] = {
    None: (),
    "sdpa_attention_forward": (sdpa_attention,),
    "flash_attention_forward": (flash_attention, modeling_flash_attention_utils),
    "flex_attention_forward": (flex_attention,),
}
_HARMLESS = {"lazy_import_flash_attention", "fa_peft_integration_check"}  # they choose a build and a dtype
_verdicts: dict[tuple[ModuleType, ...], tuple[list[Any], str | None]] = {}


@torch.compiler.assume_constant_result
def in_attention(implementation: str) -> str | None:
    """What keeps this implementation and its masks from being transformers' plain ones, if anything does."""
    function = ALL_ATTENTION_FUNCTIONS.get(implementation)
    name = function and getattr(function, "__name__", "")
    modules = _ATTENTION.get(name)
    if modules is None or (modules and function is not getattr(modules[0], name)):  # it may page a cache, for one
        return f"the implementation {implementation!r} is not one of transformers' plain ones"
    if is_foreign(masking_utils.ALL_MASK_ATTENTION_FUNCTIONS.get(implementation)):
        return f"the mask function of {implementation!r} has been replaced"
    if sdpa_attention in modules and F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
        return "torch's scaled_dot_product_attention has been replaced"
    return _in_modules((masking_utils, *modules))


def in_loss() -> str | None:
    return "torch's cross_entropy has been replaced" if is_foreign(F.cross_entropy) else _in_modules((loss_utils,))


def _in_modules(modules: tuple[ModuleType, ...]) -> str | None:
    places = _places(modules)
    functions = [scope.get(name) for scope, name in places]
    if modules not in _verdicts or _verdicts[modules][0] != functions:
        names = [name for (_, name), function in zip(places, functions, strict=True) if is_foreign(function)]
        _verdicts[modules] = functions, f"transformers' {names[0]} has been replaced" if names else None
    return _verdicts[modules][1]


@functools.cache
def _places(modules: tuple[ModuleType, ...]) -> list[tuple[dict[str, Any], str]]:
    """The functions that these modules define, wherever among them they are found."""
    names = {name for each in modules for name in re.findall(r"^def (\w+)", inspect.getsource(each), re.MULTILINE)}
    return [(vars(each), name) for each in modules for name in sorted(names - _HARMLESS) if name in vars(each)]
