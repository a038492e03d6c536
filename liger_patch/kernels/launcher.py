"""The one door through which every kernel is launched."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from liger_patch import hardware

Launcher = TypeVar("Launcher", bound=Callable[..., Any])

MOST_REMEMBERED = 4096  # lengths that change every step must not make the table grow
_binaries: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}
_SCALARS = frozenset({int, float, bool, str, type(None)})


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, **options: Any) -> None:
    """Run `kernel` on the device's current stream. Grids have one axis, the only one that may pass 65,535."""
    if programs:
        _run(kernel, programs, device, *args, **options)


def compile_ahead(kernel: Any, device: torch.device, *args: Any, **options: Any) -> None:
    """Get the binary of such a launch ready, so that a later call of another shape does not stall. Nothing runs."""
    if hardware.of(device).vendor != "cpu":
        _run(kernel, 0, device, *args, **options)


def _run(kernel: Any, programs: int, device: torch.device, *args: Any, **options: Any) -> None:
    if device.type == "cpu":
        from liger_patch.testing import interpreter  # imported late: it needs numpy and changes Triton

        interpreter.run(kernel, (programs,), *args, **options)
        return
    if device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return _run(kernel, programs, device, *args, **options)
    if torch.version.hip:  # there it also specialises on the size of each tensor's storage
        kernel.run(*args, grid=(programs,), warmup=False, **options, **hardware.COMPILER_OPTIONS)
        return
    # Triton works out afresh at each launch which binary serves it, and a small model then waits for the host.
    # A model's layers repeat the same launch, so the answer is kept under the arguments' exact values.
    signature = [x if type(x) in _SCALARS else _signature(x) for x in args]
    key = (kernel.fn, device.index, *options.values(), *signature)
    if (known := _binaries.get(key)) is None:
        if len(_binaries) >= MOST_REMEMBERED:
            _binaries.clear()
        binary = kernel.run(*args, grid=(programs,), warmup=False, **options, **hardware.COMPILER_OPTIONS)
        _binaries[key] = binary, [options[name] for name in kernel.arg_names[len(args) :]]
        return
    binary, constants = known
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    binary.run(programs, 1, 1, stream, binary.function, binary.packed_metadata, None, None, None, *args, *constants)


def _signature(argument: Any) -> Any:
    """All that Triton may specialise on."""
    kind = type(argument)
    if kind in _SCALARS:
        return argument
    if kind is tuple:
        first = argument[0]
        if type(first) is tuple:
            return tuple(map(_signature, argument))
        return first.dtype, first.data_ptr() % 16, argument[1:]
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16
    return argument.base.dtype, *argument.block_shape  # a TMA descriptor


def overlapping(device: torch.device) -> dict[str, bool]:
    """The options of a short kernel that follows another, and whose launch can hide behind it on Hopper and later."""
    gpu = hardware.of(device)
    return {"launch_pdl": True} if gpu.vendor == "nvidia" and gpu.arch >= 90 else {}


def strided(x: Tensor | None) -> tuple[Any, ...] | None:
    """A tensor as kernels take it: its pointer, then its strides."""
    return None if x is None else (x, *x.stride())


@functools.cache
def nowhere(dtype: torch.dtype, device: torch.device) -> Tensor:
    """A pointer that the kernel will not follow. None in its place would be compiled as another binary."""
    return torch.empty(0, dtype=dtype, device=device)


def opaque(fake: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Callable[[Launcher], Launcher]:
    """Show a launcher to torch.compile as one operator, whose outputs `fake` allocates.

    Eager calls go straight to the launcher, since the dispatcher would add about 10 us to each.
    """

    def register(launcher: Launcher) -> Launcher:
        name = "_".join([*launcher.__module__.split(".")[2:], launcher.__name__])
        torch.library.custom_op(f"liger_patch::{name}", launcher, mutates_args=mutates).register_fake(fake)
        operator = getattr(torch.ops.liger_patch, name).default

        @functools.wraps(launcher)
        def call(*args: Any) -> Any:
            return operator(*args) if torch.compiler.is_compiling() else launcher(*args)

        return cast(Launcher, call)

    return register


# Triton's own versions of these two cost about 2 us a call.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
