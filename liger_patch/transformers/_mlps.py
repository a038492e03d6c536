"""Gated MLPs, built from a transformers config. Their projections are called, so adapters and hooks on them work."""

from typing import Any

from torch import Tensor, nn

from liger_patch import ops
from liger_patch.ops.internal import joined_glu
from liger_patch.transformers._arguments import one_of

_SILU = ("silu", "swish")


class _GatedMLP(nn.Module):
    def __init__(self, config: Any, intermediate_size: int | None) -> None:
        super().__init__()
        if getattr(config, "mlp_bias", False):
            raise ValueError(f"{type(self).__name__} has no biases, and config.mlp_bias is set; use patch(model)")
        self.config, self.hidden_size = config, config.hidden_size
        self.intermediate_size = config.intermediate_size if intermediate_size is None else intermediate_size

    def _up(self, parts: int = 1) -> nn.Linear:
        return nn.Linear(self.hidden_size, parts * self.intermediate_size, bias=False)

    def _down(self) -> nn.Linear:
        return nn.Linear(self.intermediate_size, self.hidden_size, bias=False)


class LigerSwiGLUMLP(_GatedMLP):
    def __init__(self, config: Any, intermediate_size: int | None = None) -> None:
        super().__init__(config, intermediate_size)
        one_of(self, "config.hidden_act", config.hidden_act, _SILU)
        self.gate_proj, self.up_proj, self.down_proj = self._up(), self._up(), self._down()

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(ops.swiglu(self.gate_proj(x), self.up_proj(x)))


class LigerQwen3MoeSwiGLUMLP(LigerSwiGLUMLP):
    pass


class LigerPhi3SwiGLUMLP(_GatedMLP):
    """One projection gives the gates, and then the ups."""

    def __init__(self, config: Any) -> None:
        super().__init__(config, None)
        one_of(self, "config.hidden_act", config.hidden_act, _SILU)
        self.gate_up_proj, self.down_proj = self._up(2), self._down()

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(joined_glu(self.gate_up_proj(x).unsqueeze(0), "silu").squeeze(0))  # x may be a vector


class LigerBlockSparseTop2MLP(_GatedMLP):
    """One expert, with the names of Mixtral's checkpoints: `w1` is the gate, `w3` the up and `w2` the down."""

    def __init__(self, config: Any) -> None:
        super().__init__(config, None)
        one_of(self, "config.hidden_act", config.hidden_act, _SILU)
        self.w1, self.w2, self.w3 = self._up(), self._down(), self._up()

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(ops.swiglu(self.w1(x), self.w3(x)))


class LigerGEGLUMLP(_GatedMLP):
    """With GELU's tanh form, which is Gemma's. As in Liger-Kernel, the config's activation is not read."""

    def __init__(self, config: Any) -> None:
        super().__init__(config, None)
        self.gate_proj, self.up_proj, self.down_proj = self._up(), self._up(), self._down()

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(ops.geglu(self.gate_proj(x), self.up_proj(x)))
