"""An RMSNorm."""

from typing import Any

from liger_patch.engine.norm import Norm
from liger_patch.engine.run import Unsupported
from liger_patch.hf.compat.classes import role_of
from liger_patch.hf.read.module import Reader, number, require_plain, saved_copy


def norm(reader: Reader, name: str, module: Any) -> Norm:
    if module is None or role_of(module := saved_copy(name, module)) != "rms_norm":
        raise Unsupported(f"{name} is a {type(module).__name__} that is not patched")
    require_plain(name, module)
    eps = number(f"the epsilon of {name}", eps_of(module))
    return Norm(reader.tensor(name, module, "weight"), eps, *module._liger_kind)


def eps_of(module: Any) -> Any:
    if "variance_epsilon" in module.__dict__ or "variance_epsilon" in module._parameters:
        return module.variance_epsilon
    return module.eps
