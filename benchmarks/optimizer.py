"""AdamW's step on the parameters of a full model and of a LoRA model, beside torch's fused one."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import harness
from liger_patch.optim import AdamW


def shapes(model: str, rank: int | None) -> list[tuple[int, ...]]:
    """Of what a dense model trains, in full or with adapters of `rank`."""
    config = harness.WORKLOADS["models"][model]
    hidden, wide, layers = config["hidden_size"], config["intermediate_size"], config["num_hidden_layers"]
    q, kv = (config[name] * config["head_dim"] for name in ("num_attention_heads", "num_key_value_heads"))
    linears = [(q, hidden), (kv, hidden), (kv, hidden), (hidden, q), (wide, hidden), (wide, hidden), (hidden, wide)]
    if rank:
        return [shape for out, into in linears * layers for shape in ((rank, into), (out, rank))]
    embeddings = [(config["vocab_size"], hidden)] * (1 if config["tie_word_embeddings"] else 2)
    return [*embeddings, *linears * layers, *[(hidden,)] * (2 * layers + 1)]


def parameters(model: str, rank: int | None) -> list[Tensor]:
    """With gradients. PEFT's adapters are fp32."""
    dtype = torch.float32 if rank else torch.bfloat16
    everyone = [torch.randn(shape, dtype=dtype, device="cuda") for shape in shapes(model, rank)]
    for p in everyone:
        p.grad = torch.randn_like(p)
    return everyone


def stepper(everyone: list[Tensor], arm: str, clipped: bool) -> Callable[[], object]:
    if arm == "ours":
        return AdamW(everyone, lr=1e-5, max_grad_norm=1.0 if clipped else None).step
    step = torch.optim.AdamW(everyone, lr=1e-5, fused=True).step
    return (lambda: (torch.nn.utils.clip_grad_norm_(everyone, 1.0), step())) if clipped else step


def measure(everyone: list[Tensor], arm: str, clipped: bool, bytes_per_s: float) -> dict[str, Any]:
    """The share of the bandwidth counts the bytes that must move: seven passes, and one for the norm."""
    step, device, host = stepper(everyone, arm, clipped), [], []
    for _ in range(9):
        torch.cuda.synchronize()
        torch.cuda._sleep(30_000_000)  # until the host has queued the whole step
        first, start = harness.event(), time.perf_counter()
        step()
        host.append(1e3 * (time.perf_counter() - start))
        (last := harness.event()).synchronize()
        device.append(first.elapsed_time(last))
    device_ms, host_ms = (sorted(times[2:])[3] for times in (device, host))
    share = (7 + clipped) * sum(p.nbytes for p in everyone) / (1e-3 * device_ms * bytes_per_s)
    return {"device_ms": round(device_ms, 3), "host_ms": round(host_ms, 3), "share_of_bandwidth": round(share, 3)}


CASES = {"llama1b-full": ("llama-3.2-1b", None), "llama8b-lora": ("llama-3.1-8b", 16)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bandwidth", type=float, help="in bytes a second; known for the H100 and H200")
    parser.add_argument("--output", type=Path, default=Path("output"))
    args = parser.parse_args()
    harness.require_gpu()
    gpu = torch.cuda.get_device_name()
    if not (bandwidth := args.bandwidth or harness.PEAK_BYTES_PER_S.get(gpu)):
        parser.error(f"give --bandwidth, as that of the {gpu} is not known")
    for case, workload in CASES.items():
        everyone = parameters(*workload)
        for name, clipped in ((case, False), (f"{case}-clipped", True)):
            by_arm = {arm: measure(everyone, arm, clipped, bandwidth) for arm in ("torch", "ours")}
            print(f"{name:<21}", by_arm, flush=True)
            harness.save(args.output / "optimizer.json", name, by_arm, [])


if __name__ == "__main__":
    main()
