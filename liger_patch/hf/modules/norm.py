"""RMSNorm, outside the fused layer."""

from typing import Any

from torch import Tensor

from liger_patch import ops
from liger_patch.hf.plan import single_ops
from liger_patch.hf.read.norm import eps_of


def members(stock: Any, offset: float, cast_first: bool) -> dict[str, Any]:
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        if single_ops.of_norm(self):
            return stock.forward(self, hidden_states)
        weight = getattr(self, "weight", None)
        return ops.rms_norm(hidden_states, weight, eps_of(self), offset=offset, cast_first=cast_first)

    return {"forward": forward, "_liger_kind": (offset, cast_first)}
