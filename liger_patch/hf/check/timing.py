"""The time and the memory of a forward and a backward pass on a GPU."""

import contextlib
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from liger_patch.engine.memory.free import idle_in_pools
from liger_patch.hf import patch, unpatch
from liger_patch.hf.check.errors import is_out_of_memory
from liger_patch.hf.check.workload import Workload

TOKENS = 4096
WARM_UP, STEPS = 3, 7  # the first step compiles, and the second captures any graphs


def measure(model: Any, length: int, progress: Callable[[str], None]) -> dict[str, Any]:
    # Eager attention, or padding of our own choosing, would flatter the patch.
    with contextlib.suppress(ValueError):  # some families have no SDPA
        model.set_attn_implementation("sdpa")
    rows = max(TOKENS // length, 1)
    work = Workload(model, torch.ones(rows, length, dtype=torch.bool))
    progress("timing stock")
    stock = _cost(work)
    progress("timing patched")
    patch(model)
    try:
        patched = _cost(work)
    finally:
        unpatch(model)
    return {
        "rows": rows,
        "length": length,
        "attention": model.config.get_text_config()._attn_implementation,
        "stock": stock,
        "patched": patched,
        "speedup": stock["ms"] / patched["ms"] if stock and patched else None,
        "saved_gib": stock["peak_gib"] - patched["peak_gib"] if stock and patched else None,
    }


def _cost(work: Workload) -> dict[str, float] | None:
    """None if the step does not fit, which is a result too."""
    gc.collect()
    torch.cuda.empty_cache()
    earlier = idle_in_pools()
    try:
        for _ in range(WARM_UP):
            _seconds(work)
        torch.cuda.reset_peak_memory_stats()
        seconds = statistics.median([_seconds(work) for _ in range(STEPS)])
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        work.model.zero_grad()
        return None
    peak = torch.cuda.max_memory_allocated() + max(idle_in_pools() - earlier, 0)
    return {"ms": 1e3 * seconds, "peak_gib": peak / 2**30}


def _seconds(work: Workload) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work.loss().backward()
    work.model.zero_grad()
    torch.cuda.synchronize()
    return time.perf_counter() - start
