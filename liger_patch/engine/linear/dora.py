"""DoRA on any frozen linear: `gain * (W + scale * B @ A)`, where `gain` gives each row its trained magnitude.

The norm within `gain` gets no gradient, as in the paper. The adapted weight is formed for that norm alone: in 16 bits
it would lose a small adapter. As in PEFT, dropout reaches all that is added to the base's output.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch.engine.linear.lora import LoRA, dropped
from liger_patch.engine.run import Run, Unsupported
from liger_patch.ops.internal import product_into


class DoRA(NamedTuple):
    lora: LoRA
    magnitude: str

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.lora.names, self.magnitude)

    def shape(self, run: Run) -> tuple[int, ...]:
        return self.lora.base.shape(run)

    def check(self, run: Run) -> None:
        self.lora.check(run)
        if run.tensors[self.magnitude].shape != self.shape(run)[:1]:
            raise Unsupported(f"{self.magnitude} does not fit its linear")
        if any(run.tensors[name].requires_grad for name in self.lora.base.names):
            raise Unsupported(f"the linear under {self.magnitude} trains too")

    def forward(self, run: Run, x: Tensor, y: Tensor, add: bool) -> None:
        weight, inner = self._weight(run), self._dropped(run, x)
        gain = self._gain(run, weight)
        base = product_into(torch.empty_like(y), inner, weight.t())
        y.copy_(product_into(torch.empty_like(y), x, weight.t()) if self.lora.dropout else base)
        if (bias := run.tensors.get(self.lora.base.bias)) is not None:
            y.add_(bias)
        y.addcmul_(base, run.cast(gain - 1))
        product_into(y, self._hidden(run, inner), self._gained_b(run, gain).t(), True, self.lora.scale)

    def input_gradient(self, run: Run, dy: Tensor, dx: Tensor, add: bool) -> None:
        weight = self._weight(run)
        gain = self._gain(run, weight)
        added = product_into(torch.empty_like(dx), dy * run.cast(gain - 1), weight) if self.lora.dropout else dx
        keep = bool(self.lora.dropout) or add
        product_into(added, self._hidden_gradient(run, dy, gain), run.cast(run.tensors[self.lora.a]), keep)
        if self.lora.dropout:
            product_into(dropped(run, self.lora, dx, added, add), dy, weight, True)
        else:
            product_into(dx, torch.addcmul(dy, dy, run.cast(gain - 1)), weight, True)

    def trains(self, run: Run) -> bool:
        return any(name in run.needs for name in (self.lora.a, self.lora.b, self.magnitude))

    def parameter_gradients(self, run: Run, dy: Tensor, x: Tensor) -> None:
        """The magnitude's needs the base's output, which is computed again instead of saved."""
        (a, b), weight, inner = (run.tensors[name] for name in self.lora[1:3]), self._weight(run), self._dropped(run, x)
        gain, hidden = self._gain(run, weight), self._hidden(run, inner)
        db = product_into(torch.empty_like(b, dtype=torch.float32), dy.t(), hidden, scale=self.lora.scale)
        da = product_into(a.new_empty(a.shape), self._hidden_gradient(run, dy, gain).t(), inner)
        dgain = product_into(torch.empty_like(dy), inner, weight.t()).mul_(dy).sum(0, dtype=torch.float32)
        dmagnitude = (dgain + (db * b).sum(1)) / self._norm(run, weight)
        found = da, (db * gain[:, None]).to(b.dtype), dmagnitude.to(run.tensors[self.magnitude].dtype)
        run.gradients.update(zip((self.lora.a, self.lora.b, self.magnitude), found, strict=True))

    def reference(self, run: Run, x: Tensor) -> Tensor:
        (a, b), base = (run.tensors[name].to(x.dtype) for name in self.lora[1:3]), self.lora.base
        eye = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
        weight = base._replace(bias=None).reference(run, eye).t()  # type: ignore[attr-defined]
        gain = run.tensors[self.magnitude] / (weight + self.lora.scale * b @ a).detach().norm(dim=1)
        inner = F.dropout(x, self.lora.dropout)
        added = (gain - 1) * F.linear(inner, weight) + gain * F.linear(F.linear(inner, a), b) * self.lora.scale
        return (base.reference(run, x) + added).to(x.dtype)

    def _weight(self, run: Run) -> Tensor:
        return self.lora.base.matrix(run, run.dtype)

    def _norm(self, run: Run, weight: Tensor) -> Tensor:
        if self.magnitude not in run.saved:
            a, b = (run.cast(run.tensors[name]) for name in self.lora[1:3])
            adapted = product_into(weight.to(torch.float32, copy=True), b, a, True, self.lora.scale)
            run.saved[self.magnitude] = torch.linalg.vector_norm(adapted, dim=1)
        return run.saved[self.magnitude]

    def _gain(self, run: Run, weight: Tensor) -> Tensor:
        return run.tensors[self.magnitude] / self._norm(run, weight)

    def _gained_b(self, run: Run, gain: Tensor) -> Tensor:
        return run.cast(run.tensors[self.lora.b] * gain[:, None])

    def _dropped(self, run: Run, x: Tensor) -> Tensor:
        return dropped(run, self.lora, torch.empty_like(x), x) if self.lora.dropout else x

    def _hidden(self, run: Run, inner: Tensor) -> Tensor:
        a = run.cast(run.tensors[self.lora.a])
        return product_into(inner.new_empty(len(inner), len(a)), inner, a.t())

    def _hidden_gradient(self, run: Run, dy: Tensor, gain: Tensor) -> Any:
        b = self._gained_b(run, gain)
        return product_into(dy.new_empty(len(dy), b.shape[1]), dy, b, scale=self.lora.scale)
