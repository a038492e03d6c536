"""Linears that read the same input, with their outputs side by side in one matrix."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from liger_patch import kernels
from liger_patch.engine.linear import dense
from liger_patch.engine.linear.dense import Dense
from liger_patch.engine.linear.lora import Adapters, LoRA
from liger_patch.engine.linear.protocol import Linear, Pending
from liger_patch.engine.run import Run, Unsupported, columns
from liger_patch.ops.internal import product_into


@dataclass(frozen=True)
class Group:
    linears: tuple[Linear | LoRA, ...]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(name for each in self.linears for name in each.names)

    @cached_property
    def bases(self) -> list[Any]:
        return [each.base if isinstance(each, LoRA) else each for each in self.linears]

    @cached_property
    def adapters(self) -> Adapters | None:
        return Adapters(self.linears) if any(isinstance(each, LoRA) for each in self.linears) else None

    @cached_property
    def weights(self) -> list[str]:
        """Empty unless all the bases are dense, and so can be joined or handed to a kernel as they are."""
        return [each.weight for each in self.bases] if all(type(each) is Dense for each in self.bases) else []

    @cached_property
    def first_and_rest(self) -> tuple["Group", "Group"]:
        return Group(self.linears[:1]), Group(self.linears[1:])

    def widths(self, run: Run) -> list[int]:
        if id(self) not in run.widths:
            run.widths[id(self)] = [each.shape(run)[0] for each in self.bases]
        return run.widths[id(self)]

    def check(self, run: Run, width: int) -> list[int]:
        """For an input of that `width`. Returns the widths of the outputs."""
        for linear, base in zip(self.linears, self.bases, strict=True):
            linear.check(run)
            if base.shape(run)[1] != width:
                raise Unsupported(f"{base.names[0]} takes {base.shape(run)[1]} columns, and is given {width}")
        return self.widths(run)

    def forward(self, run: Run, x: Tensor) -> Tensor:
        if (y := self.on_few_rows(run, x)) is not None:
            return y
        widths = self.widths(run)
        y = x.new_empty(x.shape[0], sum(widths))
        alike = self.weights and not self.adapters and len({each.bias is None for each in self.bases}) == 1
        if alike and (weight := dense.joined(run, self.weights, x.shape[0])) is not None:
            bias = None if self.bases[0].bias is None else torch.cat([run.tensors[each.bias] for each in self.bases])
            dense.linear_into(run, y, x, weight, bias, add=False)
            return y
        parts = columns(y, widths)
        if self.adapters:  # first, since the base product then adds to it while its own tiles are in registers
            self.adapters.forward(run, x, parts)
        for linear, base, part in zip(self.linears, self.bases, parts, strict=True):
            base.forward(run, x, part, linear is not base)
        return y

    def deferred(self, run: Run, make_input: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """`forward`, in two halves: now what the backward pass needs of it, and the rest when it is asked for."""
        if self.adapters and run.state is None and self.adapters.key not in run.saved:
            self.adapters.hidden(run, x := make_input())
            return functools.partial(self.forward, run, x)
        return lambda: self.forward(run, make_input())

    def on_few_rows(
        self, run: Run, x: Tensor, activation: str | None = None, factor: Tensor | None = None
    ) -> Tensor | None:
        """A decoding step's product, or with an `activation` the gated one. None where that kernel does not serve.

        A `factor` is what the gate multiplies, for a group that has no up projection.
        """
        if run.state is None or not self.weights:
            return None
        weights = [run.tensors[name] for name in self.weights]
        biases = [run.tensors.get(each.bias) for each in self.bases]
        if activation and factor is None and len(weights) == 1:
            if self.adapters:
                return None
            weights, biases = weights[0].chunk(2), [None, None] if biases[0] is None else biases[0].chunk(2)
        one_or_qkv = len(weights) == 1 or (len(weights) == 3 and weights[1].shape == weights[2].shape)
        if not ((activation or one_or_qkv) and kernels.few_rows.suits(x, weights, biases)):
            return None
        adapted = self.adapters.on_few_rows(run, x, len(weights)) if self.adapters else None
        if self.adapters and not adapted:
            return None
        return kernels.few_rows.linear(x, weights, biases, activation, adapted, factor)

    def backward(self, run: Run, dy: Tensor, needs_input: bool = True) -> tuple[Any, Pending]:
        """The gradient of the input if that is needed, and those of the parameters once the input is there."""
        parts, dx = columns(dy, self.widths(run)), None
        dhidden: Any = self.adapters and self.adapters.hidden_gradient(run, parts)
        if needs_input:
            dx = dy.new_empty(dy.shape[0], self.bases[0].shape(run)[1])
            if self.adapters:
                self.adapters.input_gradient(run, dhidden, dx)
            if (weight := dense.joined(run, self.weights, dy.shape[0])) is not None:
                product_into(dx, dy, weight, bool(self.adapters))
            else:
                for index, (base, part) in enumerate(zip(self.bases, parts, strict=True)):
                    base.input_gradient(run, part, dx, index > 0 or bool(self.adapters))
        trained = [(base, part) for base, part in zip(self.bases, parts, strict=True) if base.trains(run)]

        def pending(x: Tensor) -> None:
            if trained:
                dense.stacked_gradients(run, self.weights, dy, x)
            for base, part in trained:
                base.parameter_gradients(run, part, x)
            if self.adapters:
                self.adapters.parameter_gradients(run, dhidden, x)

        return dx, pending if trained or (self.adapters and self.adapters.trains(run)) else None

    def reference(self, run: Run, x: Tensor) -> Tensor:
        return torch.cat([each.reference(run, x) for each in self.linears], -1)
