"""The gated delta layer of the hybrid families."""

from typing import Any

from torch import nn

from liger_patch.engine.blocks import Delta
from liger_patch.engine.run import Unsupported
from liger_patch.hf.read.adapters import SwitchedOff
from liger_patch.hf.read.linear import group
from liger_patch.hf.read.module import Reader, number, require_plain, saved_copy
from liger_patch.hf.read.norm import eps_of
from liger_patch.ops.internal import LARGEST_DELTA_HEAD, MOST_TAPS

_APART, _JOINED = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), ("in_proj_qkvz", "in_proj_ba")
SILU = ("silu", "swish")


def delta(reader: Reader, name: str, module: Any) -> Delta:
    if not (module._liger_gate and module._liger_compact):
        raise SwitchedOff(f"the decay gate or the recurrence of {name} is left alone")
    conv, norm = module._modules.get("conv1d"), saved_copy(f"{name}.norm", module._modules.get("norm"))
    require_plain(f"{name}.conv1d", conv, nn.Conv1d)
    require_plain(f"{name}.norm", norm)
    if module.activation not in SILU or getattr(norm, "activation", "silu") not in SILU:
        raise SwitchedOff(f"there is no kernel for the activation of {name}")
    if has_huge_heads(module) or module.conv_kernel_size > MOST_TAPS:
        raise SwitchedOff(f"the heads or the convolution of {name} are too large for the kernels")
    inputs = group(reader, name, module, *(_JOINED if _JOINED[0] in module._modules else _APART))
    # Padding is cleared after these, where transformers clears their input.
    if reader.bias(f"{name}.conv1d", conv) or any(each.endswith(".bias") for each in inputs.names):
        raise Unsupported(f"a projection or the convolution of {name} has a bias")
    return Delta(
        name,
        inputs,
        group(reader, name, module, "out_proj"),
        reader.tensor(f"{name}.conv1d", conv, "weight"),
        reader.tensor(name, module, "A_log"),
        reader.tensor(name, module, "dt_bias"),
        reader.tensor(f"{name}.norm", norm, "weight"),
        number(f"the epsilon of {name}.norm", eps_of(norm)),
        module.num_k_heads,
        module.head_k_dim,
        module.num_v_heads,
        module.head_v_dim,
    )


def has_huge_heads(module: Any) -> bool:
    """Beyond what the kernels take."""
    return max(module.head_k_dim, module.head_v_dim) > LARGEST_DELTA_HEAD
