"""Whether a module outside the fused layer runs its op on our kernel. Each returns the reason if it does not."""

from typing import Any

from liger_patch.hf.read import experts
from liger_patch.hf.read.delta import SILU
from liger_patch.hf.read.mlp import unknown_activation
from liger_patch.hf.read.module import is_number
from liger_patch.hf.read.norm import eps_of


def of_norm(module: Any) -> str | None:
    return None if is_number(eps_of(module)) else "its epsilon is a tensor"


def of_mlp(module: Any) -> str | None:
    return unknown_activation(module)


def of_gated_norm(module: Any) -> str | None:
    name = getattr(module, "activation", "silu")
    return None if name in SILU else f"there is no kernel for its activation, {name}"


def of_module(part: str, module: Any) -> str | None:
    decide = {"rms_norm": of_norm, "mlp": of_mlp, "experts": experts.unusual, "gated_norm": of_gated_norm}.get(part)
    return decide(module) if decide else None
