"""The ways in which a check ends without a verdict."""

import torch


class BadInput(ValueError):
    """The model or the settings cannot be checked as given."""


class Unfinished(RuntimeError):
    """The check began, and something other than the patch stopped it."""


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator and cuBLAS raise plain RuntimeErrors.
    signs = ("out of memory", "allocate memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)
