"""The ways in which a check ends without a verdict."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch


class BadInput(ValueError):
    """The model or the settings cannot be checked as given."""


class Unfinished(RuntimeError):
    """The check began, and something other than the patch stopped it."""


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator and cuBLAS raise plain RuntimeErrors.
    signs = ("out of memory", "allocate memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


@contextlib.contextmanager
def as_bad_input(what: str, remedy: str = "") -> Iterator[None]:
    """The hub, the JSON reader, safetensors and each config's validators have their own kinds of error."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        # torch lists every weight whose shape is wrong.
        cause = " ".join(cause.splitlines()[:2]) if "size mismatch for" in cause else cause
        if "normal_kernel" in cause and "'Byte'" in cause:  # transformers draws what is missing, even in 4 bits
            cause = "some 4-bit weights that the config asks for are missing, or have other names"
        raise BadInput(f"{what}: {cause}" + f"; {remedy}" * bool(remedy)) from error


def require(package: str, user: str) -> Any:
    try:
        return importlib.import_module(package)
    except Exception as error:  # a build for another torch or CUDA raises more than ImportError
        remedy = f"run: pip install --upgrade {package}"
        raise BadInput(f"{user} needs {package}, which cannot be imported ({error}); {remedy}") from error
