"""The gated MLP, outside the fused layer."""

from typing import Any

from torch import Tensor

from liger_patch.hf.plan import single_ops
from liger_patch.hf.read.mlp import activation_of
from liger_patch.log import warn_once
from liger_patch.ops.internal import glu, joined_glu


def members(stock: Any) -> dict[str, Any]:
    def forward(self: Any, x: Tensor) -> Tensor:
        if reason := single_ops.of_mlp(self):
            warn_once(f"mlp is left alone: {reason}")
            return stock.forward(self, x)
        if "gate_up_proj" in self._modules:
            return self.down_proj(joined_glu(self.gate_up_proj(x), activation_of(self)))
        gate = self.gate_proj(x)
        gate = self._gaussian_topk(gate) if self.__dict__.get("activation_sparsity") else gate  # Gemma 3n's
        return self.down_proj(glu(gate, self.up_proj(x), activation_of(self)))

    return {"forward": forward}
