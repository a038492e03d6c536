"""bitsandbytes' 4-bit linear."""

import functools
from typing import Any

import torch
from torch import Tensor

from liger_patch.engine.linear import FourBit
from liger_patch.engine.run import Unsupported
from liger_patch.hf.read.module import Reader, full_name, require_plain

_PARTS = ("weight", "values", "scales", "scale_values", "outer_scales", "offset")


def linear(reader: Reader, name: str, module: Any) -> FourBit:
    require_plain(name, module, type(module))
    if (settings := _settings(module._parameters.get("weight"))) is None:
        raise Unsupported(f"{name} is not quantised yet, or is sharded or packed for the CPU")
    count, size, block, stored = settings
    parts = tuple(f"{name}.{each}" for each in _PARTS[:count])
    reader.fetchers.append(functools.partial(_tensors, module._parameters, parts, settings))
    compute = module.compute_dtype if module.compute_type_is_set else None
    return FourBit(parts, reader.bias(name, module), size, block, stored, compute)


def _settings(weight: Any) -> Any:
    """How many tensors it has, its shape, its block size and its dtype. None unless it is in the usual format."""
    state: Any = getattr(weight, "quant_state", None)
    if state is None or full_name(weight) != "bitsandbytes.nn.modules.Params4bit" or len(state.shape) != 2:
        return None
    if getattr(state, "packing_format_for_cpu", False) or (state.nested and state.state2.blocksize != 256):
        return None
    return 6 if state.nested else 3, tuple(state.shape), state.blocksize, state.dtype


def _tensors(parameters: dict[str, Any], names: tuple[str, ...], settings: Any) -> dict[str, Tensor]:
    """Through the weight as it is now: merging an adapter replaces it, and its scales with it."""
    if _settings(weight := parameters.get("weight")) != settings:
        raise Unsupported(f"{names[0]} has been quantised in another way", "patch again")
    state = weight.quant_state  # type: ignore[union-attr]
    nested = (state.state2.code, state.state2.absmax, state.offset) if state.nested else ()
    with torch._C.DisableTorchFunctionSubclass():
        packed = weight.detach().view(torch.uint8)  # type: ignore[union-attr]
    return dict(zip(names, (packed, state.code, state.absmax, *nested), strict=True))
