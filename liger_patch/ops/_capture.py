"""Capturing CUDA graphs beside whatever else the process does. Not public."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch


def new_pool() -> Any:
    """Memory for graphs that never run at the same time."""
    torch.cuda.empty_cache()  # a pool cannot use what earlier pools and eager passes have left in the cache
    return torch.cuda.graph_pool_handle()


def capture(function: Callable[[], None], pool: Any) -> Callable[[], None]:
    """Record the launches of `function`, without running them. Returns a function that runs them."""
    stream, _ = _side_stream(torch.cuda.current_device())
    return _captured(function, stream, pool).replay


def _captured(function: Callable[[], Any], stream: Any, pool: Any) -> Any:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        # "relaxed" lets other threads, such as a data loader's, go on with their own CUDA calls.
        graph.capture_begin(pool, capture_error_mode="relaxed")
        try:
            function()
        except BaseException:
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()
    return graph


@functools.cache
def _side_stream(device: int) -> tuple[Any, Any]:
    """The stream, and a graph that is kept for its pool alone.

    cuBLAS takes a workspace for each stream, whose address goes into every graph. torch.compile frees the workspaces
    at times, so ours must come from a pool that nothing else will ever use.
    """
    stream, matrix = torch.cuda.Stream(device), torch.zeros(16, 16, device=device)
    matrix.mm(matrix)  # this thread's cuBLAS handle cannot be made during a capture
    return stream, _captured(lambda: (matrix.mm(matrix), torch.addmm(matrix[0], matrix, matrix)), stream, None)
