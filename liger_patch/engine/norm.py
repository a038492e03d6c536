"""RMSNorm, as a part of a step or of a block."""

from typing import NamedTuple

import torch
from torch import Tensor

from liger_patch import kernels, reference
from liger_patch.engine.run import Run, Unsupported
from liger_patch.ops.internal import KERNEL_DTYPES, WIDEST_ROW

NO_NORM = (0.0, 0.0, True)  # the settings for a kernel that takes a norm and is given none


class Norm(NamedTuple):
    weight: str
    eps: float
    offset: float = 0.0
    cast_first: bool = True

    @property
    def settings(self) -> tuple[float, float, bool]:
        return self[1:]

    @property
    def kind(self) -> tuple[float, bool]:
        """Norms that share a launch must share this."""
        return self[2:]

    def check(self, run: Run, width: int) -> None:
        weight = run.tensors[self.weight]
        if width > WIDEST_ROW:
            raise Unsupported(f"{self.weight} is wider than the kernels' {WIDEST_ROW}")
        if weight.shape != (width,) or weight.dtype not in KERNEL_DTYPES:
            raise Unsupported(f"{self.weight} is {weight.dtype} {list(weight.shape)}, for rows of {width}")

    def forward(self, run: Run, x: Tensor, out: Tensor | None = None) -> Tensor:
        out = torch.empty_like(x, dtype=run.dtype) if out is None else out
        return kernels.rms_norm.forward_into(out, x, run.tensors[self.weight], self.settings)

    def backward(
        self, run: Run, dx: Tensor, dy: Tensor, x: Tensor, addend: Tensor | None = None, y: Tensor | None = None
    ) -> Tensor:
        """Write the gradient of `x` plus `addend` into `dx`, and the forward pass's result again into `y`."""
        run.gradients[self.weight] = kernels.rms_norm.backward_into(
            dx, dy, x, run.tensors[self.weight], self.weight in run.needs, self.settings, addend, y
        )
        return dx

    def reference(self, run: Run, x: Tensor) -> Tensor:
        return reference.rms_norm(x, run.tensors[self.weight], *self.settings)
