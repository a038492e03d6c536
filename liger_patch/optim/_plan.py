"""Which tensors share a launch. It is worked out once, and holds for as long as only the gradients move."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from liger_patch import hardware, registry
from liger_patch.optim._tensors import Sharding, Tensors
from liger_patch.reference import adamw as twin

if hardware.HAS_TRITON:
    from liger_patch.kernels import adamw as kernel


class Work(NamedTuple):
    """One step on tensors with the same device and sharding. Only `update` changes any."""

    device: torch.device
    sharding: Sharding
    sum_of_squares: Callable[[], Tensor]
    get_ready: Callable[[Tensor | None], None]  # does all that may fail; like `update`, it takes the gradients' scale
    update: Callable[[Tensor | None], None]


class Plan:
    def __init__(self, tensors: Tensors, shardings: Sequence[Sharding], steps: Sequence[Any]) -> None:
        tensors.check()
        # Each parameter's `step` is a view of this, so that one addition counts for all.
        self.steps = np.array([float(step) for step in steps], np.float32)
        self.step_views = torch.from_numpy(self.steps).unbind()
        self.step_addresses = list(map(Tensor.data_ptr, self.step_views))
        self.shardings = list(dict.fromkeys(shardings))  # in the same order on every rank
        members: dict[tuple[Any, ...], list[int]] = {}
        for index, (p, g, m, v) in enumerate(zip(*tensors, strict=True)):
            if p.numel():
                fits = all(x.is_contiguous() for x in (p, m, v)) and torch.float64 not in (p.dtype, g.dtype)
                members.setdefault((p.device, shardings[index], fits, p.dtype, g.dtype), []).append(index)
        self.parts: list[tuple[list[int], Sharding, kernel.Batch | None]] = []
        for (device, sharding, fits, _, gradient_dtype), indices in members.items():
            batch = None
            if fits and registry.runs_triton(device):
                parameters, _, firsts, seconds = ([each[i] for i in indices] for each in tensors)
                batch = kernel.Batch(parameters, firsts, seconds, gradient_dtype)
            self.parts.append((indices, sharding, batch))

    def work(self, tensors: Tensors, factors: np.ndarray, keys: np.ndarray) -> list[Work]:
        """`factors` and `keys` have a row for each parameter."""
        return [
            _on_kernel(batch, sharding, [tensors.gradients[i] for i in indices], factors[indices], keys[indices])
            if batch
            else _on_twin(sharding, [[each[i] for each in tensors] for i in indices], factors[indices], keys[indices])
            for indices, sharding, batch in self.parts
        ]


def _on_kernel(
    batch: "kernel.Batch", sharding: Sharding, gradients: list[Tensor], factors: np.ndarray, keys: np.ndarray
) -> Work:
    gradients = list(map(Tensor.contiguous, gradients))
    tables = batch.tables(gradients, factors, keys)

    def update(scale: Tensor | None) -> None:
        batch.update(tables, scale)
        gradients.clear()  # any copies had to live until the launch

    return Work(batch.device, sharding, partial(batch.sum_of_squares, tables), partial(batch.compile, tables), update)


def _on_twin(sharding: Sharding, rows: list[list[Tensor]], factors: np.ndarray, keys: np.ndarray) -> Work:
    def sum_of_squares() -> Tensor:
        return torch.stack([twin.sum_of_squares(gradient) for _, gradient, _, _ in rows]).sum()

    def get_ready(scale: Tensor | None) -> None:
        twin.make_room(max((row[0] for row in rows), key=Tensor.numel))

    def update(scale: Tensor | None) -> None:
        for row, own, key in zip(rows, factors.tolist(), keys.tolist(), strict=True):
            twin.update(row, twin.Factors(*own), key, scale)

    return Work(rows[0][0].device, sharding, sum_of_squares, get_ready, update)


def gradient_norm(work: Sequence[Work], shardings: Sequence[Sharding], device: torch.device) -> Tensor:
    """Over all devices and all ranks' shards, in fp32. A rank whose shards are empty joins each reduction too."""
    totals = []
    for sharding in shardings:
        sums = [each.sum_of_squares().to(device, torch.float32) for each in work if each.sharding == sharding]
        total = _added(sums) if sums else torch.zeros((), dtype=torch.float32, device=device)
        if sharding is not None:
            mesh, dimensions = sharding
            if total.device.type != mesh.device_type:  # offloaded
                total = total.to(mesh.device_type)
            for dimension in dimensions:
                torch.distributed.all_reduce(total, group=mesh.get_group(dimension))
        totals.append(total.to(device))
    return _added(totals).sqrt()


def _added(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
