"""LoRA on any linear. The adapters of a group run together, so that one product serves all their A matrices."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch import kernels
from liger_patch.engine.linear.dense import matrix_gradient, stacked_gradients
from liger_patch.engine.linear.protocol import Linear
from liger_patch.engine.run import Run, Unsupported, columns
from liger_patch.ops.internal import autocast_dtype, product_into

SEED = "dropout_seed"  # among a run's saved tensors: the masks are drawn again from it


class LoRA(NamedTuple):
    base: Any  # a `Linear`. Under DoRA it also has a `bias`, and gives its weight as a `matrix`
    a: str
    b: str
    scale: float
    dropout: float = 0.0

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.base.names, self.a, self.b)

    def check(self, run: Run) -> None:
        self.base.check(run)
        a, b = run.tensors[self.a], run.tensors[self.b]
        if not (
            a.dim() == b.dim() == 2 and (b.shape[0], a.shape[1], a.shape[0]) == (*self.base.shape(run), b.shape[1])
        ):
            raise Unsupported(f"the shapes of {self.a} and {self.b} do not fit their linear")
        # Without autocast PEFT computes in the adapter's dtype, whose range fp16 lacks.
        if run.dtype not in (a.dtype, torch.bfloat16, torch.float32, autocast_dtype(a)):
            raise Unsupported(
                f"an adapter is {a.dtype} and its input {run.dtype}, without autocast", "use autocast, or bfloat16"
            )

    def reference(self, run: Run, x: Tensor) -> Tensor:
        return self.added_to(run, x, self.base.reference(run, x))

    def added_to(self, run: Run, x: Tensor, y: Tensor) -> Tensor:
        """The reference, given the base's output."""
        a, b = run.tensors[self.a], run.tensors[self.b]
        return (y + F.linear(F.linear(F.dropout(x.to(a.dtype), self.dropout), a), b) * self.scale).to(y.dtype)


class Adapters:
    """Those of one group. Their low-rank activations lie side by side in `hidden`, which is small and always saved."""

    def __init__(self, linears: Sequence[Linear | LoRA]) -> None:
        self.places = [place for place, each in enumerate(linears) if isinstance(each, LoRA)]
        self.members = [each for each in linears if isinstance(each, LoRA)]
        self.names = (*(each.a for each in self.members), *(each.b for each in self.members))
        self.drops = any(each.dropout for each in self.members)
        self.key = f"{self.names[0]}.hidden"

    def hidden(self, run: Run, x: Tensor) -> Tensor:
        if self.key not in run.saved:
            ranks, a = self._stacked(run)
            hidden = run.saved[self.key] = x.new_empty(x.shape[0], a.shape[0])
            if not self.drops:
                return product_into(hidden, x, a.t())
            for each, part, own in zip(self.members, columns(hidden, ranks), a.split(ranks), strict=True):
                product_into(part, dropped(run, each, torch.empty_like(x), x), own.t())
        return run.saved[self.key]

    def forward(self, run: Run, x: Tensor, ys: Sequence[Tensor], add: bool = False) -> None:
        """Write each adapter's share into its linear's place among `ys`, or `add` it."""
        parts = columns(self.hidden(run, x), self._ranks(run))
        for place, each, part in zip(self.places, self.members, parts, strict=True):
            product_into(ys[place], part, run.adapter(each.b, ys[place].shape[1]).t(), add, each.scale)

    def on_few_rows(self, run: Run, x: Tensor, linears: int) -> Any:
        """What a decoding step's kernel adds to its product. None unless all the `linears` have like adapters."""
        (a, b), unbiased = ([run.tensors[each[place]] for each in self.members] for place in (1, 2)), [None] * linears
        kinds = {(each.scale, len(matrix)) for each, matrix in zip(self.members, a, strict=True)}
        if self.drops or len(a) != linears or len(kinds) > 1 or len(a[0]) > kernels.few_rows.MOST_RANK:
            return None
        if not kernels.few_rows.suits(x, a + b, unbiased * 2):
            return None
        a += a[1:] * (linears == 2)  # the kernel takes one matrix or three
        return kernels.few_rows.Adapted(kernels.few_rows.linear(x, a, [None] * len(a), None), b, self.members[0].scale)

    def hidden_gradient(self, run: Run, dys: Sequence[Tensor]) -> Tensor:
        """It also takes the gradients of the B matrices."""
        hidden, ranks = run.saved[self.key], self._ranks(run)
        dhidden = torch.empty_like(hidden)
        parts = zip(self.places, self.members, columns(hidden, ranks), columns(dhidden, ranks), strict=True)
        for place, each, part, dpart in parts:
            product_into(dpart, dys[place], run.adapter(each.b, dys[place].shape[1]), scale=each.scale)
            matrix_gradient(run, each.b, dys[place], part, each.scale)
        return dhidden

    def input_gradient(self, run: Run, dhidden: Tensor, dx: Tensor, add: bool = False) -> None:
        ranks, a = self._stacked(run)
        if not self.drops:
            product_into(dx, dhidden, a, add)
            return
        for index, (each, dpart, own) in enumerate(
            zip(self.members, columns(dhidden, ranks), a.split(ranks), strict=True)
        ):
            dropped(run, each, dx, product_into(torch.empty_like(dx), dpart, own), add or index > 0)

    def trains(self, run: Run) -> bool:
        return any(each.a in run.needs for each in self.members)

    def parameter_gradients(self, run: Run, dhidden: Tensor, x: Tensor) -> None:
        """Those of the A matrices."""
        if not self.drops and stacked_gradients(run, self.names[: len(self.members)], dhidden, x):
            return
        for each, dpart in zip(self.members, columns(dhidden, self._ranks(run)), strict=True):
            if each.a in run.needs:
                matrix_gradient(run, each.a, dpart, dropped(run, each, torch.empty_like(x), x) if self.drops else x)

    def _ranks(self, run: Run) -> list[int]:
        return [run.tensors[each.a].shape[0] for each in self.members]

    def _stacked(self, run: Run) -> tuple[list[int], Tensor]:
        ranks = self._ranks(run)
        return ranks, run.adapter(self.names[0], sum(ranks))


def dropped(run: Run, adapter: LoRA, out: Tensor, x: Tensor, add: bool = False) -> Tensor:
    """Write `x` under the adapter's mask into `out`. The mask is the same in every pass of a call."""
    stream = zlib.crc32(adapter.a.encode()) >> 1
    return kernels.dropout.apply(out, x, run.saved[SEED], stream, adapter.dropout, add, run.first_token)
