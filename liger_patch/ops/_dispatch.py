"""What every op does between its argument checks and its kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from liger_patch import reference, registry
from liger_patch.registry import Implementation

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
WIDEST_ROW = 32768  # for the kernels that hold a whole row or head in one program


def define(
    op: str, triton: Callable[..., Any], handles: tuple[str, ...] = (), fallback: Callable[..., Any] | None = None
) -> None:
    """Register an op's reference, or a `fallback` in its place, and its Triton form."""
    registry.register(Implementation(op, "torch", fallback or getattr(reference, op), priority=0, handles=None))
    gpus = registry.TRITON_HARDWARE

    def run(*args: Any) -> Any:
        if torch.compiler.is_compiling():  # which cannot trace a Function that is given one tensor twice
            args = tuple(x.view_as(x) if isinstance(x, Tensor) else x for x in args)
        return triton(*args)

    registry.register(
        Implementation(op, "triton", run, priority=20, hardware=gpus, dtypes=KERNEL_DTYPES, handles=handles)
    )


def select(op: str, traits: tuple[str, ...] = (), /, **tensors: Tensor | None) -> Callable[..., Any]:
    """The implementation for a call on `tensors`. The first gives the device and the dtype, and all must share it."""
    leader, first = next(iter(tensors.items()))
    assert first is not None
    device, dtype = first.device, first.dtype
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if tensor.device != device:
            raise ValueError(f"{op}: {name} is on {tensor.device} and {leader} on {device}; expected one device")
        if tensor.dtype == torch.float64:
            dtype = torch.float64
        if type(tensor) is not Tensor and type(tensor) is not nn.Parameter and "subclass" not in traits:
            traits = (*traits, "subclass")  # sharded, quantised or lazy: its pointer does not hold its values
    return registry.choose(op, device, dtype, traits) if first.numel() else getattr(reference, op)


def fusable(ops: tuple[str, ...], *tensors: Tensor) -> bool:
    """Whether a kernel outside the registry may stand in for `ops` on these. torch.compile does its own fusing."""
    device = tensors[0].device
    return not torch.compiler.is_compiling() and all(
        type(x) in (Tensor, nn.Parameter)
        and x.numel()
        and x.device == device
        and registry.all_on_triton(ops, device, x.dtype)
        for x in tensors
    )


def present(**options: object) -> tuple[str, ...]:
    """The names of the options in use, as the traits of a call."""
    # By truth, since under torch.compile a comparison of sizes is a symbol, which is never `False`.
    return tuple([name for name, value in options.items() if isinstance(value, Tensor) or value])


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which torch would multiply by `x` here."""
    device = x.device.type
    active = device != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if active else x.dtype


def autocasts_to_fp32(x: Tensor) -> bool:
    """Whether torch's softmax and softplus would give fp32 for `x` here, which they do under a GPU's autocast."""
    return x.is_cuda and x.dtype != torch.float64 and torch.is_autocast_enabled("cuda")


def saveable(x: Tensor) -> Tensor:
    """A teacher's tensor that the backward pass can keep. One made under `inference_mode` has to be copied."""
    must_copy = not torch.compiler.is_compiling() and x.is_inference() and torch.is_grad_enabled()
    return x.clone() if must_copy else x


def first_order_only(op: str) -> None:
    """Call at the top of a backward pass that autograd cannot see into.

    `once_differentiable` is not enough: it stays silent when the incoming gradient is a constant.
    """
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError(f"{op}: create_graph=True needs a second derivative, which it lacks; use plain torch there")
