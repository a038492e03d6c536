"""bitsandbytes' 4-bit linear."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from liger_patch.engine.linear import FourBit
from liger_patch.engine.run import Unsupported
from liger_patch.hf.read.module import Reader, full_name, require_plain

_PARTS = ("weight", "values", "scales", "scale_values", "outer_scales", "offset")


def linear(reader: Reader, name: str, module: Any) -> FourBit:
    require_plain(name, module, type(module))
    if (settings := _settings(_state(module))) is None:
        raise Unsupported(f"{name} is not quantised yet, or is packed for the CPU")
    count, size, block, stored = settings
    parts = tuple(f"{name}.{each}" for each in _PARTS[:count])
    reader.fetchers.append(functools.partial(_tensors, module, parts, settings))
    compute = module.compute_dtype if module.compute_type_is_set else None
    return FourBit(parts, reader.bias(name, module), size, block, stored, compute)


def _state(module: Any) -> Any:
    """The scales. FSDP puts a parameter without them in the weight's place, so the module refers to them too."""
    own = getattr(module._parameters.get("weight"), "quant_state", None)
    return module.quant_state if own is None else own


def _settings(state: Any) -> Any:
    """How many tensors a weight has, its shape, its block size and its dtype. None unless it is in the usual format."""
    if state is None or len(state.shape) != 2:
        return None
    if getattr(state, "packing_format_for_cpu", False) or (state.nested and state.state2.blocksize != 256):
        return None
    return 6 if state.nested else 3, tuple(state.shape), state.blocksize, state.dtype


def _tensors(module: Any, names: tuple[str, ...], settings: Any) -> dict[str, Tensor]:
    """Through the weight as it is now: merging an adapter replaces it, and its scales with it."""
    weight, state = module._parameters.get("weight"), _state(module)
    if type(weight) is not nn.Parameter and full_name(weight) != "bitsandbytes.nn.modules.Params4bit":
        raise Unsupported(f"{names[0]} is sharded or computed")
    if _settings(state) != settings:
        raise Unsupported(f"{names[0]} has been quantised in another way", "patch again")
    nested = (state.state2.code, state.state2.absmax, state.offset) if state.nested else ()
    with torch._C.DisableTorchFunctionSubclass():
        packed = weight.detach().view(torch.uint8)
    return dict(zip(names, (packed, state.code, state.absmax, *nested), strict=True))
