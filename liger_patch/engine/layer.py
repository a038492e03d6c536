"""A decoder layer as a list of residual steps, and its two passes, without autograd.

Each residual add shares a launch with the norms on either side of it. A block's normalised input is not saved: the
kernel that takes the norm's gradient writes it again.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_patch import kernels
from liger_patch.engine.blocks import MLP, Block, Experts, Parallel
from liger_patch.engine.blocks.tiled import Tiled
from liger_patch.engine.linear import DoRA, LoRA
from liger_patch.engine.linear.lora import SEED
from liger_patch.engine.norm import NO_NORM, Norm
from liger_patch.engine.run import Run, Unsupported

Following = tuple[Norm, Tensor] | None  # the norm that reads a step's result, and its weight


class Step(NamedTuple):
    """`x + scale * post(block(pre(x)))`"""

    pre: Norm | None
    block: Block
    post: Norm | None = None
    scale: float = 1.0

    @property
    def norms(self) -> list[Norm]:
        return [norm for norm in (self.pre, self.post) if norm]

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.block.names, *(norm.weight for norm in self.norms))

    def input(self, run: Run, x: Tensor) -> Tensor:
        return self.pre.forward(run, x) if self.pre else run.cast(x)

    def add(
        self, run: Run, total: Tensor, x: Tensor, update: Tensor, following: Following, gain: Tensor | None = None
    ) -> Tensor | None:
        """Write the step's result, times a `gain`, into `total`. Returns what the `following` norm makes of that."""
        norm, weight = following or (self.post, None)
        post: tuple[Any, float] = (run.tensors[self.post.weight], self.post.eps) if self.post else (None, 0.0)
        normed = torch.empty_like(update) if following else None
        settings = norm.settings if norm else NO_NORM
        kernels.residual.add(total, x, update, self.scale, *post, normed, weight, settings, gain)
        return normed

    def backward(self, run: Run, dtotal: Tensor, x: Tensor, update: Any, needs_input: bool) -> Tensor | None:
        dupdate = dtotal if self.scale == 1 else dtotal * self.scale
        dupdate = self.post.backward(run, torch.empty_like(update), dupdate, update) if self.post else run.cast(dupdate)
        needs_input = needs_input or (self.pre is not None and self.pre.weight in run.needs)
        dinput, pending = self.block.backward(run, dupdate, needs_input)
        del dupdate, update
        if self.pre and needs_input:
            normed: Any = torch.empty_like(dinput) if pending else None
            dx: Any = self.pre.backward(run, torch.empty_like(x), dinput, x, dtotal, normed)
        else:
            normed, dx = pending and self.input(run, x), dtotal + dinput if needs_input else None
        if pending:
            pending(normed)
        return dx

    def reference(self, run: Run, x: Tensor) -> Tensor:
        update = self.block.reference(run, self.pre.reference(run, x) if self.pre else x)
        return x + self.scale * (self.post.reference(run, update) if self.post else update)


@dataclass(frozen=True)
class Layer:
    steps: tuple[Step, ...]
    gain: str | None = None  # a tensor of one number, never trained, which multiplies the last step's result

    @cached_property
    def adapters(self) -> list[LoRA]:
        groups = [group for step in self.steps for group in step.block.groups]
        linears = [each.lora if isinstance(each, DoRA) else each for group in groups for each in group.linears]
        return [each for each in linears if isinstance(each, LoRA)]

    @cached_property
    def drops(self) -> bool:
        return any(each.dropout for each in self.adapters)

    @cached_property
    def adapter_names(self) -> list[str]:
        groups = [group for step in self.steps for group in step.block.groups]
        return [name for group in groups if group.adapters for name in group.adapters.names]

    @cached_property
    def always_saved(self) -> frozenset[str]:
        """The small tensors that even a checkpoint holds."""
        groups = [group for step in self.steps for group in step.block.groups]
        return frozenset([SEED, *(group.adapters.key for group in groups if group.adapters)])

    @cached_property
    def tiled(self) -> "Layer":
        """The same layer, with its feed-forward blocks taking a tile of tokens at a time."""
        wide = MLP, Experts, Parallel
        steps = [
            step._replace(block=Tiled(step.block)) if isinstance(step.block, wide) else step for step in self.steps
        ]
        return replace(self, steps=tuple(steps))

    @cached_property
    def names_up_to(self) -> list[frozenset[str]]:
        """For each step, its tensors and those of the steps before it."""
        return [
            frozenset(name for step in self.steps[: end + 1] for name in step.names) for end in range(len(self.steps))
        ]

    def check(self, run: Run, x: Tensor) -> None:
        """Raise `Unsupported` unless the kernels can take these tensors and an input like `x`."""
        if x.dtype not in (run.dtype, torch.float32):
            raise Unsupported(f"its input is {x.dtype} under {run.dtype} autocast")
        for name, tensor in run.tensors.items():
            if tensor.device != x.device:
                raise Unsupported(f"{name} is on {tensor.device} and its input on {x.device}")
        norms = [norm for step in self.steps for norm in step.norms]
        dtypes = {run.tensors[norm.weight].dtype for norm in norms} - {x.dtype}
        if len({norm.kind for norm in norms}) > 1 or (dtypes and dtypes != {run.tensors[norms[0].weight].dtype}):
            raise Unsupported("its norms differ in kind or dtype")
        for norm in norms:
            norm.check(run, x.shape[-1])
        for step in self.steps:
            step.block.check(run, x.shape[-1])

    def forward(self, run: Run, x: Tensor, normed: Tensor | None = None) -> Callable[[Tensor, Following], Any]:
        """Compute all that the backward pass needs. The function that is returned does the rest, as `Step.add`.

        `normed` is the first block's input, where the layer before has made that already.
        """
        if self.drops and SEED not in run.saved:  # now, as the last product runs after the saving
            run.saved[SEED] = new_seed(x.device)
        for index, step in enumerate(self.steps):
            finish = step.block.forward(run, step.input(run, x) if normed is None else normed)
            normed = None
            if step.post:  # whose gradient needs the block's output, so that only here is it recomputed too
                finish = _constant(run.save(f"{index}.update", finish()))
            if index + 1 < len(self.steps):
                pre, total = self.steps[index + 1].pre, run.save(f"{index + 1}.residual", torch.empty_like(x))
                normed, x = step.add(run, total, x, finish(), pre and (pre, run.tensors[pre.weight])), total
                del finish
        return lambda out, following: step.add(run, out, x, finish(), following, run.tensors.get(self.gain))

    def backward(self, run: Run, dout: Tensor, x: Tensor, needs_input: bool) -> Tensor | None:
        """The gradient of `x`, if that is needed. The others go to `run.gradients`."""
        upstream: Any = torch.mul(dout, run.tensors[self.gain], out=torch.empty_like(dout)) if self.gain else dout
        for index in reversed(range(len(self.steps))):
            below = needs_input or (index > 0 and not self.names_up_to[index - 1].isdisjoint(run.needs))
            residual = run.saved.pop(f"{index}.residual") if index else x
            upstream = self.steps[index].backward(
                run, upstream, residual, run.saved.pop(f"{index}.update", None), below
            )
            if not below:
                return None
        return upstream

    def reference(self, run: Run, x: Tensor) -> Tensor:
        for step in self.steps:
            x = step.reference(run, x)
        return (x * run.tensors[self.gain]).to(x.dtype) if self.gain else x


def new_seed(device: torch.device) -> Tensor:
    return torch.randint(2**62, (1,), device=device)


def _constant(x: Tensor) -> Callable[[], Tensor]:
    return lambda: x
