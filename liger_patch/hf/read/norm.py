"""An RMSNorm."""

from typing import Any

from liger_patch.engine.norm import Norm
from liger_patch.engine.run import Unsupported
from liger_patch.hf.compat.classes import role_of
from liger_patch.hf.read.module import Reader, number, require_plain, saved_copy


def norm(reader: Reader, name: str, module: Any) -> Norm:
    module, eps = _patched(name, module)
    return Norm(reader.tensor(name, module, "weight"), eps, *module._liger_kind)


def weightless(name: str, module: Any) -> float:
    """The epsilon of a norm that has no weight."""
    module, eps = _patched(name, module)
    if getattr(module, "weight", None) is not None:
        raise Unsupported(f"{name} has a weight")
    return eps


def _patched(name: str, module: Any) -> tuple[Any, float]:
    if module is None:
        raise Unsupported(f"{name} is missing")
    if role_of(module := saved_copy(name, module)) != "rms_norm":
        raise Unsupported(f"{name} is a {type(module).__name__} that is not patched")
    require_plain(name, module)
    return module, number(f"the epsilon of {name}", eps_of(module))


def eps_of(module: Any) -> Any:
    if "variance_epsilon" in module.__dict__ or "variance_epsilon" in module._parameters:
        return module.variance_epsilon
    return module.eps
