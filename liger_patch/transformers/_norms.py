"""The norms, softmax and sparsemax as modules. As in Liger-Kernel, each result has the dtype of its input."""

import torch
from torch import Tensor, nn

from liger_patch import ops
from liger_patch.transformers._arguments import one_of, unset

_FILLS = {"ones": torch.ones, "zeros": torch.zeros}
_ONE_KERNEL = "it chooses among Liger-Kernel's kernels, and ops.pin chooses among ours"


class LigerRMSNorm(nn.Module):
    """`ops.rms_norm`. `in_place` allows the incoming gradient to be overwritten, which ours never is."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "llama",
        init_fn: str = "ones",
        in_place: bool = True,
        row_mode: bool | None = None,
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__()
        one_of(self, "casting_mode", casting_mode, ("llama", "gemma"))
        one_of(self, "init_fn", init_fn, tuple(_FILLS))
        unset(self, _ONE_KERNEL, row_mode=row_mode)
        self.weight: Tensor | None
        self.register_parameter("weight", nn.Parameter(_FILLS[init_fn](hidden_size)) if elementwise_affine else None)
        self.variance_epsilon, self.offset, self.casting_mode = eps, offset, casting_mode
        self.in_place, self.row_mode, self.elementwise_affine = in_place, row_mode, elementwise_affine

    def forward(self, hidden_states: Tensor) -> Tensor:
        eps, cast_first = self.variance_epsilon, self.casting_mode == "llama"
        normed = ops.rms_norm(hidden_states, self.weight, eps, offset=self.offset, cast_first=cast_first)
        return normed.to(hidden_states.dtype)

    def extra_repr(self) -> str:
        width = "no weight" if self.weight is None else len(self.weight)
        return f"{width}, eps={self.variance_epsilon}, offset={self.offset}"


class LigerRMSNormForGemma(LigerRMSNorm):
    def __init__(
        self, hidden_size: int, eps: float = 1e-6, offset: float = 1.0, casting_mode: str = "gemma",
        init_fn: str = "zeros", in_place: bool = True, row_mode: bool | None = None,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, eps, offset, casting_mode, init_fn, in_place, row_mode)


class LigerRMSNormForGemma2(LigerRMSNorm):
    def __init__(
        self, hidden_size: int, eps: float = 1e-6, offset: float = 1.0, casting_mode: str = "gemma",
        init_fn: str = "zeros", in_place: bool = False, row_mode: bool | None = None,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, eps, offset, casting_mode, init_fn, in_place, row_mode)


class LigerRMSNormForQwen3Next(LigerRMSNormForGemma2):
    pass


class LigerRMSNormForGemma3(LigerRMSNorm):
    def __init__(
        self, dim: int, eps: float = 1e-6, offset: float = 1.0, casting_mode: str = "gemma",
        init_fn: str = "zeros", in_place: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(dim, eps, offset, casting_mode, init_fn, in_place)


class LigerRMSNormForGemma4(LigerRMSNorm):
    def __init__(
        self, dim: int, eps: float = 1e-6, offset: float = 0.0, casting_mode: str = "gemma",
        init_fn: str = "ones", in_place: bool = False, with_scale: bool = True,
    ) -> None:  # fmt: skip
        super().__init__(dim, eps, offset, casting_mode, init_fn, in_place, None, with_scale)
        self.with_scale = with_scale


class LigerRMSNormForOlmo2(LigerRMSNorm):
    def __init__(
        self, hidden_size: int, eps: float = 1e-6, offset: float = 0.0, casting_mode: str = "llama",
        init_fn: str = "ones", in_place: bool = False, row_mode: bool | None = None,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, eps, offset, casting_mode, init_fn, in_place, row_mode)


class LigerLayerNorm(nn.Module):
    """`ops.layer_norm`. As in Liger-Kernel there is always a trained bias, and `bias=True` starts it at random."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        bias: bool = False,
        init_fn: str = "ones",
        impl: str | None = None,
        mode: str | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        one_of(self, "init_fn", init_fn, tuple(_FILLS))
        unset(self, _ONE_KERNEL, impl=impl, mode=mode, backend=backend)
        self.hidden_size, self.eps, self.variance_epsilon = hidden_size, eps, eps
        self.weight = nn.Parameter(_FILLS[init_fn](hidden_size))
        self.bias = nn.Parameter((torch.randn if bias else torch.zeros)(hidden_size))

    def forward(self, hidden_states: Tensor) -> Tensor:
        return ops.layer_norm(hidden_states, self.weight, self.bias, self.variance_epsilon).to(hidden_states.dtype)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.variance_epsilon}"


class LigerSoftmax(nn.Module):
    """`ops.softmax` over the last dimension."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        return ops.softmax(x).to(x.dtype)


class LigerSparsemax(nn.Module):
    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return ops.sparsemax(x, self.dim).to(x.dtype)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"
