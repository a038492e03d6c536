"""Capturing CUDA graphs beside whatever else the process does."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

# All captures share one stream, and none may see the allocator's cache emptied. In torch 2.11 a random draw on the GPU
# raises while any thread captures, so sampling takes its turn too.
_turn = threading.Lock()


def available(device: torch.device) -> bool:
    """Whether a replay would do all that the same launches do: nothing else is recording or watching them."""
    return (
        device.type == "cuda"
        and not torch.version.hip
        and device.index == torch.cuda.current_device()
        and not torch.cuda.is_current_stream_capturing()
        and torch._C._autograd._top_saved_tensors_default_hooks(False) is None
        and not torch._C._len_torch_dispatch_stack()
    )


def bucket(tokens: int, least_step: int = 128, an_octave: int = 8) -> int:
    """The next of a few sizes. With eight to an octave, at most a ninth of a large one is filling."""
    step = max(least_step, (1 << tokens.bit_length()) // (2 * an_octave))
    return -(-tokens // step) * step


def matmul_settings() -> tuple[Any, ...]:
    """torch's switches that choose among cuBLAS's kernels, and so are built into a graph."""
    matmul = torch.backends.cuda.matmul
    reductions = matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction
    return matmul.fp32_precision, matmul.allow_fp16_accumulation, *reductions


def new_pool() -> Any:
    """Memory for graphs that never run at the same time."""
    with _turn:
        torch.cuda.empty_cache()  # a pool cannot use what earlier pools and eager passes have left in the cache
    return torch.cuda.graph_pool_handle()


def capture(function: Callable[[], None], pool: Any) -> Callable[[], None]:
    """Record the launches of `function`, without running them. Returns a function that runs them."""
    torch.clear_autocast_cache()  # a cast weight from outside the graph would be stale at a replay, or freed
    try:
        with _turn:
            stream, lasting = _side_stream(torch.cuda.current_device())
            _held = _with_workspaces(stream, lasting.pool())  # until the capture is over
            return _captured(function, stream, pool).replay
    finally:
        torch.clear_autocast_cache()


def multinomial(probabilities: torch.Tensor, num_samples: int) -> torch.Tensor:
    with _turn:
        return torch.multinomial(probabilities, num_samples)


def _captured(function: Callable[[], Any], stream: Any, pool: Any) -> Any:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        try:
            # "relaxed" lets other threads, such as a data loader's, go on with their own CUDA calls.
            graph.capture_begin(pool, capture_error_mode="relaxed")
            function()
            graph.capture_end()
        except BaseException:
            _abandon(graph, stream, pool)
            raise
    return graph


def _abandon(graph: Any, stream: Any, pool: Any) -> None:
    """After a failed capture, the stream, the allocator and the random generator each still count as capturing."""
    with contextlib.suppress(RuntimeError):
        if torch.cuda.is_current_stream_capturing():
            graph.capture_end()
    with contextlib.suppress(RuntimeError):
        if pool is not None:
            torch._C._cuda_endAllocateToPool(stream.device.index, pool)
    with contextlib.suppress(RuntimeError):
        (other := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="relaxed")
        torch.cuda._sleep(0)  # an empty graph would warn, and a tensor may find no memory
        other.capture_end()


@functools.cache
def _side_stream(device: int) -> tuple[Any, Any]:
    """The stream, and a graph that is kept for its pool alone."""
    stream = torch.cuda.Stream(device)
    return stream, _with_workspaces(stream, None)


def _with_workspaces(stream: Any, pool: Any) -> Any:
    """A graph whose capture makes cuBLAS take from `pool` the workspaces that this thread lacks on `stream`.

    Their addresses go into every later graph. torch.compile frees them at times, and so does the end of any graph of
    the stream in newer torch. So they must come from a pool that stays, and that nothing else uses.
    """
    matrix = torch.zeros(16, 16, device=stream.device)
    matrix.mm(matrix)  # this thread's cuBLAS handle cannot be made during a capture
    return _captured(lambda: (matrix.mm(matrix), torch.addmm(matrix[0], matrix, matrix)), stream, pool)
