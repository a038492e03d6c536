"""What a device is, in the terms that the registry and the tile tables use."""

import functools
import importlib.util
from dataclasses import dataclass

import torch

from liger_patch import versions

versions.require("torch")  # every module that uses torch comes through here

# Triton comes with torch's builds for GPUs, each of which has its own, so we do not ask pip for it.
TRITON_PROBLEM = versions.shortfall("triton") if importlib.util.find_spec("triton") else "is not installed"
HAS_TRITON = TRITON_PROBLEM is None
# For every kernel. From 3.10, Triton fuses multiply-adds only if it is asked to.
COMPILER_OPTIONS = {"enable_fp_fusion": True}


@dataclass(frozen=True)
class Hardware:
    vendor: str  # "nvidia", "amd", or torch's device type for anything else
    arch: int = 0  # the compute capability: 90 for an H100, 94 for gfx942
    shared_memory: int = 0  # bytes that one program may use
    processors: int = 4

    def __str__(self) -> str:
        return f"nvidia sm_{self.arch}" if self.vendor == "nvidia" else self.vendor


# Set by `testing.targets`, which compiles for GPUs that are not there.
pretended: Hardware | None = None


def of(device: torch.device) -> Hardware:
    return pretended or _detect(device)


@torch.compiler.assume_constant_result
def lacks_fp8(device: torch.device) -> str | None:
    """Why `device` cannot store e4m3, or None if it can."""
    gpu = of(device)
    oldest = {"nvidia": 89, "amd": 94}.get(gpu.vendor, 0)
    return f"this GPU ({gpu}) has no FP8; it takes sm_89 or gfx942, or later" if gpu.arch < oldest else None


@functools.cache
def _detect(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware(device.type)
    gpu = torch.cuda.get_device_properties(device)
    shared_memory = getattr(gpu, "shared_memory_per_block_optin", 64 * 1024)  # ROCm builds lack the field
    return Hardware(
        "amd" if torch.version.hip else "nvidia", 10 * gpu.major + gpu.minor, shared_memory, gpu.multi_processor_count
    )
