"""What the benchmarks share: the workloads, fresh processes, GPU timing and the result files."""

import concurrent.futures
import datetime
import importlib.metadata
import importlib.util
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import turns

WORKLOADS = json.loads(Path(__file__).with_name("workloads.json").read_text())
PACKAGES = ["torch", "triton", "transformers", "peft", "trl", "bitsandbytes"]
PACKAGES += ["liger-kernel", "unsloth", "unsloth-zoo", "adasplash", "entmax", "fla-core", "torchao"]
PEAK_BYTES_PER_S = {"NVIDIA H100 80GB HBM3": 3.35e12, "NVIDIA H200": 4.8e12}  # from the data sheets
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that asking for a GPU does not spoil later forks


def config_of(model: str, **changes: Any) -> Any:
    from transformers import AutoConfig

    settings = WORKLOADS["models"][model] | changes
    if pattern := settings.pop("layer_pattern", None):
        settings["layer_types"] = [pattern[index % len(pattern)] for index in range(settings["num_hidden_layers"])]
    return AutoConfig.for_model(**settings)


def let_fla_run() -> None:
    """It refuses Hopper with Triton 3.4 to 3.7.0, which may miscompile one of its tiles. Its time is the same."""
    if importlib.util.find_spec("fla"):
        vars(importlib.import_module("fla.ops.common.chunk_o"))["TRITON_ABOVE_3_7_1"] = True


def let_unsloth_probe() -> None:
    """It tries a backward pass while it compiles a layer. Under a checkpoint's hooks, torch 2.11 deadlocks there."""
    attention = vars(importlib.import_module("unsloth.utils.hf_packed_attention"))
    probe = attention["_varlen_in_graph_probe"]

    def unhooked(*shape: Any) -> bool:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            return probe(*shape)

    attention["_varlen_in_graph_probe"] = unhooked


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("The benchmarks need a GPU, and torch finds none.")


def processes(count: int, preload: Sequence[str]) -> concurrent.futures.ProcessPoolExecutor:
    """Fresh processes, forked from one that has done the slow imports and has not touched the GPU.

    Those cannot include transformers, which imports torchao where that is installed, and torchao touches the GPU.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(list(preload))
    return concurrent.futures.ProcessPoolExecutor(count, context, turns.join)


def save(path: Path, name: str, result: dict[str, Any], problems: list[str]) -> None:
    """Put one workload's or case's figures into a result file. Those already there stay, if the setting is the same."""
    found = reversed(list(importlib.metadata.distributions()))  # of two versions on the path, the first is imported
    installed = {each.name.lower().replace("_", "-"): each.version for each in found}
    setting = {"date": str(datetime.date.today()), "gpu": torch.cuda.get_device_name(), "cuda": torch.version.cuda}
    setting |= {package: installed[package] for package in PACKAGES if package in installed}
    record = json.loads(path.read_text()) if path.exists() else {}
    if record.get("setting") != setting:
        record = {"setting": setting, "problems": [], "results": {}}
    record["problems"] = [each for each in record["problems"] if not each.startswith(f"{name}:")] + problems
    record["results"][name] = result
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=1) + "\n")


def percentiles(samples: Sequence[float]) -> list[float]:
    """The 20th, 50th and 80th."""
    values = torch.tensor(samples, dtype=torch.float64)
    return [round(x, 2) for x in values.quantile(values.new_tensor([0.2, 0.5, 0.8])).tolist()]


def peak_gib() -> float:
    """torch counts no activation of a CUDA graph once it is captured, so their pools are added whole."""
    pools = [each for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"])]
    uncounted = sum(each["total_size"] - each["allocated_size"] for each in pools)
    return round((torch.cuda.max_memory_allocated() + uncounted) / 2**30, 2)


def event() -> Any:
    mark = torch.cuda.Event(enable_timing=True)
    mark.record()
    return mark


def clear_cache_and_stall(host_seconds: float) -> None:
    """Empty the L2 cache, then hold the GPU until the host has queued what follows, so that Python is not timed."""
    torch.empty(2**26, dtype=torch.int32, device="cuda").zero_()
    torch.cuda._sleep(int(min(2 * host_seconds + 1e-4, 3e-3) * 2e9))


def time_on_gpu(function: Callable[[], object], seconds: float = 0.05) -> tuple[list[float], float]:
    """Percentiles of the GPU's time for one call, and the host's time to queue it, in microseconds."""
    function()
    host, total = 1e9, 1e9
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        function()
        host = min(host, time.perf_counter() - start)
        torch.cuda.synchronize()
        total = min(total, time.perf_counter() - start)
    marks = []
    for _ in range(max(7, min(30, int(seconds / total)))):
        clear_cache_and_stall(host)
        first = event()
        function()
        marks.append((first, event()))
    torch.cuda.synchronize()
    return percentiles([1e3 * first.elapsed_time(last) for first, last in marks]), round(1e6 * host, 1)
