"""What a bug report needs. A probe that fails gives its error as its answer."""

import importlib
import importlib.metadata
import os
import platform
from collections.abc import Callable
from typing import Any

from liger_patch import toolchain, versions

PACKAGES = (
    "liger-patch", "torch", "triton", "triton-rocm", "triton-xpu", "transformers", "accelerate", "peft", "trl",
    "kernels", "bitsandbytes", "deepspeed", "flash-attn", "flash-linear-attention", "liger-kernel", "numpy",
)  # fmt: skip
# Named one by one: the output gets pasted in public, and other variables hold tokens.
VARIABLES = (
    "LIGER_PATCH_BACKEND", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF", "TRITON_INTERPRET", "HF_HUB_OFFLINE", "CC",
)  # fmt: skip
MODULES = ("torch", "triton", "transformers", "liger_patch.ops", "liger_patch.hf")


def describe() -> dict[str, dict[str, Any]]:
    return {
        "system": {
            "python": platform.python_version(),
            "platform": platform.platform(),
            "c_compiler": toolchain.c_compiler(),
            "build_tools": _answer(_build_tools),
        },
        "packages": {name: _answer(version, name) for name in PACKAGES},
        "imports": {name: _answer(_imports, name) for name in MODULES},
        "gpu": {"runtime": _answer(_runtime), "devices": _answer(_devices), "test_kernel": _answer(_test_kernel)},
        "variables": {name: os.environ[name] for name in VARIABLES if name in os.environ},
    }


def _answer(probe: Callable[..., str | None], *args: str) -> str | None:
    try:
        return probe(*args)
    except Exception as error:
        return f"failed with {type(error).__name__}: {' '.join(str(error).split())}"


def _build_tools() -> str:
    lack = toolchain.lack()
    return "ok" if lack is None else f"on a GPU, Triton {lack}"


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _imports(module: str) -> str:
    if module == "liger_patch.hf":
        versions.require("torch", "transformers")
    importlib.import_module(module)
    return "ok"


def _runtime() -> str | None:
    from torch import version

    return f"ROCm {version.hip}" if version.hip else f"CUDA {version.cuda}" if version.cuda else None


def _devices() -> str | None:
    import torch

    if _runtime():
        torch.cuda.init()  # raises the reason, where `is_available` would only say no
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return (
        "; ".join(f"{gpu.name} ({gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB)" for gpu in gpus) or None
    )


def _test_kernel() -> str:
    """Triton can import and still be unable to compile."""
    import torch

    from liger_patch import ops

    if not torch.cuda.is_available():
        return "not run, as torch finds no GPU"
    x = torch.linspace(-4, 4, 64, device="cuda")
    verdict = "ok" if torch.allclose(ops.softmax(x), x.softmax(-1), rtol=1e-4) else "wrong values"
    return f"{verdict}, on {ops.explain('softmax', x.device, x.dtype)}"
