"""The one door through which every kernel is launched."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Launcher = TypeVar("Launcher", bound=Callable[..., Any])


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, **options: Any) -> None:
    """Run `kernel` on the device's current stream. Grids have one axis, the only one that may pass 65,535."""
    if programs:
        _run(kernel, (programs,), device, *args, **options)


def _run(kernel: Any, grid: tuple[int], device: torch.device, *args: Any, **options: Any) -> None:
    if device.type == "cpu":
        from liger_patch.testing import interpreter  # imported late: it needs numpy and changes Triton

        interpreter.run(kernel, grid, *args, **options)
    elif device.index == torch.cuda.current_device():
        kernel.run(*args, grid=grid, warmup=False, **options)
    else:
        with torch.cuda.device(device):
            kernel.run(*args, grid=grid, warmup=False, **options)


def strided(x: Tensor | None) -> tuple[Any, ...] | None:
    """A tensor as kernels take it: its pointer, then its strides."""
    return None if x is None else (x, *x.stride())


def opaque(fake: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Callable[[Launcher], Launcher]:
    """Show a launcher to torch.compile as one operator, whose outputs `fake` allocates.

    Eager calls go straight to the launcher, since the dispatcher would add about 10 us to each.
    """

    def register(launcher: Launcher) -> Launcher:
        name = f"{launcher.__module__.rpartition('.')[2]}_{launcher.__name__}"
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
