"""The runs that the verdict rests on. Each is measured against stock in float32, whose gradients wait on the host."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from liger_patch.hf import patch, unpatch
from liger_patch.hf.check import verdict
from liger_patch.hf.check.errors import Unfinished, is_out_of_memory
from liger_patch.hf.check.routing import Routing, choosing
from liger_patch.hf.check.verdict import Errors
from liger_patch.hf.check.workload import Workload, padding, without_dropout

LOSS_SCALE = 64  # keeps float16's gradients from underflowing, and shows a backward pass that ignores its input
NUDGE = 1e-5  # about 80 units in float32's last place: it stands for the rounding of all the layers


def compare(
    model: Any, length: int, dtype: torch.dtype, notes: list[str], progress: Callable[[str], None]
) -> list[dict[str, Any]]:
    """One comparison in float32, where a wrong formula stands out, and one in `dtype` if that is another."""
    real = padding(length, left=dtype != torch.float16)  # there stock's eager attention can give NaN for left padding
    with without_dropout(model):
        first = _on_batch(Workload(model, real), dtype, notes, progress)
        if all(each["match"] for each in first) or any(each["certain"] for each in first):
            return first
        # A value that lands on a kink, such as a clamp's, is an accident of the batch. A fault comes back.
        progress("a difference is too large; trying other tokens")
        second = _on_batch(Workload(model, real, seed=1), dtype, [], progress)
    if all(each["match"] for each in second):
        worst = verdict.worst(first)
        notes.append(
            f"on a first batch {worst['name']} differed by {worst['difference']:.1e}, where {worst['allowed']:.1e} was "
            "allowed; the figures are those of a second batch"
        )
    return second


def _on_batch(
    work: Workload, dtype: torch.dtype, notes: list[str], progress: Callable[[str], None]
) -> list[dict[str, Any]]:
    def judge(precision: torch.dtype) -> dict[str, Any]:
        name, nudged = str(precision).removeprefix("torch."), precision == torch.float32
        progress(f"patched, {name}")
        patch(work.model, cuda_graphs=not reference.choices)  # a graph would keep its own choice of experts
        try:
            if work.real.is_cuda:  # a small model trains on CUDA graphs from its second step on
                _step(work, reference.routing(), lambda name, gradient: None)
            ours = reference.errors(routing := reference.routing())
        finally:
            unpatch(work.model)
        pinned = routing.replayed == len(reference.choices)
        if not pinned:
            notes.append(f"in {name}, not every choice of experts could be held to stock's, so rounding may flip some")
        progress(f"control: stock, {name}" + ", nudged" * nudged)
        with _nudged(work.model) if nudged else contextlib.nullcontext():
            control = reference.errors(reference.routing() if pinned else Routing(work.real))
        if not control.finite():
            raise Unfinished(f"the stock model's loss or gradients are not finite in {name}; try another --dtype")
        return verdict.judge(name, ours, control, sum(each.requires_grad for each in work.model.parameters()))

    with _in_float32(work.model):
        progress("reference: stock, float32")
        reference = _Reference(work)
        found = [judge(torch.float32)]
    return found if dtype == torch.float32 else [*found, judge(dtype)]


class _Reference:
    def __init__(self, work: Workload) -> None:
        self.work, recorder = work, Routing(work.real)
        self.gradients: dict[str, Tensor] = {}
        self.norms: dict[str, float] = {}
        try:
            self.loss, self.choices = _step(work, recorder, self._keep), recorder.choices
        except Exception as error:  # Gemma 3n in 4 bits, for one
            if is_out_of_memory(error):
                raise
            raise Unfinished(f"this set-up fails without the patch too: {type(error).__name__}: {error}") from error
        if not all(map(math.isfinite, (self.loss, *self.norms.values()))):
            raise Unfinished("the stock model's loss or gradients are not finite in float32, so there is no reference")
        # For gradients that are zero but for rounding.
        self.least_norm = 1e-3 * verdict.median(norm for norm in self.norms.values() if norm) or 1e-30

    def _keep(self, name: str, gradient: Tensor) -> None:
        self.gradients[name], self.norms[name] = gradient.cpu(), gradient.norm().item()

    def routing(self) -> Routing:
        return Routing(self.work.real, self.choices)

    def errors(self, routing: Routing) -> Errors:
        found: dict[str, float] = {}
        extra: list[str] = []

        def measure(name: str, gradient: Tensor) -> None:
            if name in self.gradients:
                difference = self.gradients[name].to(gradient.device, copy=True).sub_(gradient)
                found[name] = difference.norm().item() / (self.norms[name] + self.least_norm)
            else:
                extra.append(name)

        loss = _step(self.work, routing, measure)
        lost = [name for name in self.gradients if name not in found]
        return Errors(abs(loss - self.loss) / (abs(self.loss) or 1), found, lost, extra)


def _step(work: Workload, routing: Routing, take: Callable[[str, Tensor], None]) -> float:
    """The loss. Each gradient goes to `take` as it arrives and is then freed, so the device never holds them all."""

    def arrived(name: str, parameter: Tensor) -> None:
        if parameter.grad is not None:
            take(name, parameter.grad)
            parameter.grad = None

    trained = [(name, each) for name, each in work.model.named_parameters() if each.requires_grad]
    with contextlib.ExitStack() as hooks:
        for name, parameter in trained:
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(functools.partial(arrived, name)))
        with contextlib.nullcontext() if routing.given == [] else choosing(routing.choose):
            loss = work.loss()
        (LOSS_SCALE * loss).backward()
    return loss.item()


@contextlib.contextmanager
def _in_float32(model: Any) -> Iterator[None]:
    """Widening is exact, so there is no need for a copy. `model.to` would also round what was loaded in float32."""
    halves = (torch.float16, torch.bfloat16)
    # 4-bit codes may be stored as 16-bit floats. They stay, and the dtypes that they are expanded to change.
    tensors = [each for each in (*model.parameters(), *model.buffers()) if not hasattr(each, "quant_state")]
    narrow = [(each, each.dtype) for each in tensors if each.dtype in halves]
    with contextlib.ExitStack() as settings:
        for linear in (each for each in model.modules() if hasattr(each, "quant_state")):
            settings.enter_context(mock.patch.object(linear, "compute_dtype", torch.float32))
            settings.enter_context(mock.patch.object(linear.weight.quant_state, "dtype", torch.float32))
        for tensor, _ in narrow:
            tensor.data = tensor.data.float()
        yield
    for tensor, dtype in narrow:
        tensor.data = tensor.data.to(dtype)


@contextlib.contextmanager
def _nudged(model: Any) -> Iterator[None]:
    """Disturb the embeddings, to see how far this model carries an error of rounding's size."""

    def nudge(module: Any, inputs: Any, output: Tensor) -> Tensor:
        return output * (1 + NUDGE * torch.randn_like(output))

    with model.get_input_embeddings().register_forward_hook(nudge):
        yield
