"""A frozen 4-bit weight, NF4 or FP4. It is dequantised for each product, and never kept."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch import kernels
from liger_patch.engine.run import Run, Unsupported
from liger_patch.ops.internal import product_into


class FourBit(NamedTuple):
    parts: tuple[str, ...]  # as `kernels.four_bit` takes them: three, or six with nested scales
    bias: str | None
    size: tuple[int, int]
    block: int
    stored: torch.dtype  # of the weight before it was quantised
    compute: torch.dtype | None = None  # of the products, where the layer's are in fp32

    @property
    def names(self) -> tuple[str, ...]:
        return self.parts if self.bias is None else (*self.parts, self.bias)

    def shape(self, run: Run) -> tuple[int, ...]:
        return self.size

    def check(self, run: Run) -> None:
        blocks, wide = -(-math.prod(self.size) // self.block), torch.float32
        nested = [(torch.uint8, blocks), (wide, 256), (wide, -(-blocks // 256)), (wide, 1)]
        wanted = [(torch.uint8, -(-math.prod(self.size) // 2)), (wide, 16)]
        wanted += nested if len(self.parts) > 3 else [(wide, blocks)]
        given = [(x.dtype, x.numel()) for x in map(run.tensors.get, self.parts) if x is not None and x.is_contiguous()]
        if given != wanted or self.block not in (32, 64, 128, 256, 512, 1024, 2048, 4096):
            raise Unsupported(f"the codes and scales of {self.parts[0]} do not fit its shape")
        if self.bias and run.tensors[self.bias].shape != self.size[:1]:
            raise Unsupported(f"{self.bias} does not fit its weight")

    def matrix(self, run: Run, dtype: torch.dtype) -> Tensor:
        parts = [run.tensors[name] for name in self.parts]
        return kernels.four_bit.dequantise_into(parts[0].new_empty(self.size, dtype=dtype), self.block, parts)

    def forward(self, run: Run, x: Tensor, y: Tensor, add: bool) -> None:
        dtype = self._dtype(run.dtype)
        product_into(y, x.to(dtype), self.matrix(run, dtype).t(), add)
        if self.bias:
            y.add_(run.tensors[self.bias])

    def input_gradient(self, run: Run, dy: Tensor, dx: Tensor, add: bool) -> None:
        dtype = self._dtype(run.dtype)
        # In this pass alone, bitsandbytes rounds to the stored dtype first.
        weight = self.matrix(run, dtype if self.stored == torch.float32 else self.stored)
        product_into(dx, dy.to(dtype), weight.to(dtype), add)

    def trains(self, run: Run) -> bool:
        return self.bias in run.needs

    def parameter_gradients(self, run: Run, dy: Tensor, x: Tensor) -> None:
        run.gradients[self.bias] = dy.sum(0, dtype=run.tensors[self.bias].dtype)

    def reference(self, run: Run, x: Tensor) -> Tensor:
        return F.linear(x, self.reference_matrix(run).to(x.dtype), run.tensors.get(self.bias))

    def reference_matrix(self, run: Run) -> Tensor:
        packed, values, scales, *nested = (run.tensors[name] for name in self.parts)
        if nested:
            scales = nested[0][scales.long()] * nested[1].repeat_interleave(256)[: len(scales)] + nested[2]
        codes = torch.stack([packed >> 4, packed & 15], -1).flatten()[: math.prod(self.size)]
        weight = values[codes.long()] * scales.repeat_interleave(self.block)[: len(codes)]
        return weight.view(self.size)

    def _dtype(self, dtype: torch.dtype) -> torch.dtype:
        return self.compute or dtype if dtype == torch.float32 else dtype
