"""Compiles the launches of real calls for GPUs that are not in the machine, and reads what they would use."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from liger_patch import hardware
from liger_patch.hardware import Hardware

# Shared-memory limits are the vendors' published ones. sm_89 stands for the consumer cards.
TARGETS = {
    "sm_80": Hardware("nvidia", 80, 163 * 1024, 108),
    "sm_89": Hardware("nvidia", 89, 99 * 1024, 128),
    "sm_90": Hardware("nvidia", 90, 227 * 1024, 132),
    "sm_100": Hardware("nvidia", 100, 227 * 1024, 148),
    "gfx942": Hardware("amd", 94, 64 * 1024, 304),
}


@contextlib.contextmanager
def pretending(target: str) -> Iterator[None]:
    """Make the registry and the tile tables take every device for `target`."""
    before, hardware.pretended = hardware.pretended, TARGETS[target]
    try:
        yield
    finally:
        hardware.pretended = before


@dataclass(frozen=True)
class _AbsentDriver:
    """As much of a driver as Triton needs to specialise and compile a launch."""

    target: str

    def get_current_device(self) -> str:
        return self.target

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        gpu = TARGETS[self.target]
        return GPUTarget("cuda", gpu.arch, 32) if gpu.vendor == "nvidia" else GPUTarget("hip", self.target, 64)


@contextlib.contextmanager
def driver_for(target: str) -> Iterator[None]:
    """Make Triton compile for `target`. Nothing can be launched."""
    drivers = triton.runtime.driver
    before = drivers._active
    drivers.set_active(_AbsentDriver(target))
    try:
        yield
    finally:
        drivers.set_active(before)


def compile_for(target: str, kernel: Any, *args: Any, **options: Any) -> Any:
    with driver_for(target):
        return kernel.run(*args, grid=None, warmup=True, **options, **hardware.COMPILER_OPTIONS)


@dataclass(frozen=True)
class Usage:
    registers: int
    spilled_bytes: int
    shared_bytes: int
    wide_loads: int  # instructions that move 16 bytes a thread, or a whole tile


def usage(compiled: Any) -> Usage:
    """What a kernel compiled for an NVIDIA target takes."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    counts = dict(re.findall(r"(REG|STACK):(\d+)", text))
    wide = re.findall(r"ld\.global\S*\.(?:v4\.b32|v2\.b64)|cp\.async\.cg|cp\.async\.bulk", compiled.asm["ptx"])
    return Usage(int(counts["REG"]), int(counts["STACK"]), compiled.metadata.shared, len(wide))
