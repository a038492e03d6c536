"""The tensors of one step, as this rank holds them, and the checks on them."""

import sys
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
Sharding = tuple[Any, tuple[int, ...]] | None  # a device mesh, and those of its dimensions that split a tensor


class Tensors(NamedTuple):
    """Four lists with an entry for each parameter that has a gradient."""

    parameters: list[Tensor]
    gradients: list[Tensor]
    firsts: list[Tensor]
    seconds: list[Tensor]

    def local(self) -> "Tensors":
        """With each DTensor replaced by this rank's shard."""
        if (dtensor := _dtensor()) not in set(map(type, self.parameters)):
            return self
        gradients = [
            g.redistribute(p.device_mesh, p.placements)  # type: ignore[attr-defined]
            if type(p) is type(g) is dtensor and g.placements != p.placements  # type: ignore[attr-defined]
            else g
            for p, g in zip(self.parameters, self.gradients, strict=True)
        ]
        lists = self._replace(gradients=gradients)
        return Tensors(*([_shard(x) if type(x) is dtensor else x for x in each] for each in lists))

    def fingerprint(self) -> list[list[Any]]:
        """What must stay the same for a plan to hold. A step's time on the host is mostly this."""
        dtype, moments = attrgetter("dtype"), self.firsts + self.seconds
        return [
            *(list(map(read, self.parameters)) for read in (Tensor.data_ptr, Tensor.numel, Tensor.stride, dtype)),
            *(
                list(map(read, self.gradients))
                for read in (type, Tensor.numel, attrgetter("dtype", "layout", "is_cpu"))
            ),
            *(list(map(read, moments)) for read in (Tensor.data_ptr, attrgetter("nbytes"))),
        ]

    def check(self) -> None:
        """Raise for whatever would otherwise fail halfway through the update, or corrupt memory."""
        for row in zip(*self, strict=True):
            parameter = row[0]
            for name, x in zip(("parameter", "gradient", "exp_avg", "exp_avg_sq"), row, strict=True):
                if problem := _problem(x, parameter, is_written=name != "gradient"):
                    raise ValueError(f"AdamW: the {name} of shape {tuple(x.shape)} {problem}")


def sharding(parameter: Any) -> Sharding:
    if type(parameter) is not _dtensor():
        return None
    return parameter.device_mesh, tuple(i for i, each in enumerate(parameter.placements) if not each.is_replicate())


def _dtensor() -> Any:
    """The class, if anyone has imported it, which takes a second."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def _shard(x: Any) -> Tensor:
    local = x._local_tensor
    return local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local


def _problem(x: Tensor, parameter: Tensor, is_written: bool) -> str | None:
    if x.layout != torch.strided:
        return "is sparse; use torch.optim.SparseAdam"
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"is a {type(x).__name__}, whose memory does not hold its values; use torch.optim.AdamW"
    if x.dtype not in DTYPES:
        return f"is {x.dtype}; expected bfloat16, float16, float32 or float64"
    if x.shape != parameter.shape or x.device != parameter.device:
        return f"on {x.device} belongs to a parameter of shape {tuple(parameter.shape)} on {parameter.device}"
    if x.numel() and not x.untyped_storage().size():
        return "has had its memory freed"
    if is_written and x.dtype != parameter.dtype:
        return f"is {x.dtype} and its parameter {parameter.dtype}; load_state_dict(state_dict()) casts the state"
    if is_written and x.numel() and any(size > 1 and not step for size, step in zip(x.shape, x.stride(), strict=True)):
        return "is expanded, so that its elements share memory; clone it"
    return None
