"""The optimizer: torch's arguments and state, around a step that first prepares everything and then updates."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from liger_patch import registry
from liger_patch.optim._plan import Plan, gradient_norm
from liger_patch.optim._tensors import Tensors, sharding
from liger_patch.reference.adamw import Factors, scramble


class AdamW(torch.optim.AdamW):
    """torch's AdamW in one launch for each device and dtype, with stochastic rounding for bf16.

    With `max_grad_norm`, a step uses the gradients as `clip_grad_norm_` over all groups would leave them, without
    changing them, and sets `grad_norm`. `foreach` and `fused` make no difference. `amsgrad`, `capturable` and
    `differentiable` raise.
    """

    grad_norm: Tensor | None = None  # of the last step, before clipping
    _kept: tuple[Any, Plan] | None = None  # what the last plan was made for, and that plan

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"AdamW: max_grad_norm is {max_grad_norm}; expected a positive number, or None")
        self.max_grad_norm = max_grad_norm
        flags: dict[str, Any] = {"foreach": foreach, "capturable": capturable, "differentiable": differentiable}
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, fused=fused, **flags)
        # Steps are counted on the host, so GradScaler has to do the skipping itself, even with `fused`.
        self._step_supports_amp_scaling = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _settings(self.defaults | param_group)
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"max_grad_norm": self.max_grad_norm}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` ends here too."""
        for group in state["param_groups"]:
            group["capturable"] = False  # it says where the steps were counted, and nothing about the values
            _settings(group)
        super().__setstate__(state)
        self._kept = None
        for own in self.state.values():
            if "step" in own:
                own["step"] = own["step"].cpu()

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._step()
        return loss

    def _step(self) -> None:
        sizes = [len(group["params"]) for group in self.param_groups]
        everyone = [p for group in self.param_groups for p in group["params"]]
        places = [place for place, p in enumerate(everyone) if p.grad is not None]
        if not places:
            self.grad_norm = None
            return
        parameters = [everyone[place] for place in places]
        if parameters[0].is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("AdamW: a step cannot be captured in a CUDA graph; use torch.optim.AdamW there")
        states = [self.state.get(p) or _fresh_state(p) for p in parameters]
        moments = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq"))
        tensors = Tensors(parameters, [p.grad for p in parameters], *moments).local()
        steps = [state["step"] for state in states]

        purpose = (registry.backend(), self.max_grad_norm is None, tensors.fingerprint())
        if (
            self._kept
            and self._kept[0] == purpose
            and self._kept[1].step_addresses == list(map(Tensor.data_ptr, steps))
        ):
            plan, is_new = self._kept[1], False
        else:
            self._check(parameters)
            plan, is_new = Plan(tensors, list(map(sharding, parameters)), steps), True

        indices, counts = np.array(places, np.int32), plan.steps.astype(np.int32) + 1
        settings = np.array(list(map(_settings, self.param_groups))).repeat(sizes, axis=0)[indices]
        # The random bits follow from a parameter's place and step, which replicas and resumed runs agree on.
        work = plan.work(tensors, _factors(settings, counts), scramble(scramble(indices + 1) + counts))
        norm, scales = None, {}
        if self.max_grad_norm is not None:
            norm = gradient_norm(work, plan.shardings, tensors.parameters[0].device)
            scale = (self.max_grad_norm / (norm + 1e-6)).clamp_(max=1)
            scales = {each.device: scale.to(each.device) for each in work}
        for each in work:
            each.get_ready(scales.get(each.device))

        with _uninterrupted():  # nothing has changed so far
            for each in work:
                each.update(scales.get(each.device))
            torch.autograd.graph.increment_version(parameters)
            plan.steps += 1
            self.grad_norm = norm
            if is_new:
                self._kept = purpose, plan
                for p, state, step in zip(parameters, states, plan.step_views, strict=True):
                    state["step"] = step
                    self.state[p] = state

    def _check(self, parameters: list[Tensor]) -> None:
        if len(set(parameters)) < len(parameters):
            raise ValueError("AdamW: a parameter appears twice; list each one once")
        if self.max_grad_norm is not None and any(hasattr(p, "_fsdp_flattened") for p in parameters):
            raise ValueError("AdamW: max_grad_norm cannot see the other ranks' shards under FSDP1; use FSDP2")


def _fresh_state(parameter: Tensor) -> dict[str, Tensor]:
    moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
    return {"step": torch.zeros((), device="cpu"), **moments}


def _settings(group: dict[str, Any]) -> list[float]:
    """A group's numbers, in the order that `_factors` reads them."""
    for name in ("amsgrad", "capturable", "differentiable"):
        if group.get(name):
            raise ValueError(f"AdamW: {name}=True is not supported; use torch.optim.AdamW for it")
    if "max_grad_norm" in group:
        raise ValueError("AdamW: max_grad_norm is for all groups together; pass it to the optimizer")
    numbers = [group["lr"], *group["betas"], group["eps"], group["weight_decay"], -1 if group.get("maximize") else 1]
    if any(isinstance(x, Tensor) and not x.is_cpu for x in numbers):
        raise ValueError("AdamW: a step would have to wait for lr or betas on a GPU; pass floats or CPU tensors")
    return list(map(float, numbers))


def _factors(settings: np.ndarray, counts: np.ndarray) -> np.ndarray:
    lr, beta1, beta2, eps, weight_decay, sign = settings.T
    factors = Factors(
        beta1=beta1,
        gain1=sign * (1 - beta1),
        beta2=beta2,
        gain2=1 - beta2,
        correction2=(1 - beta2**counts) ** -0.5,
        eps=eps,
        step_size=lr / (1 - beta1**counts),
        decay=lr * weight_decay,
    )
    return np.stack(factors, axis=1)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the end, so that a checkpoint saved after it has a whole step."""
    handler, held = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
