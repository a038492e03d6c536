"""A run of transformers' Trainer on padded batches whose lengths change at every step."""

import tempfile
import time
from typing import Any

import torch
import triton
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer, TrainerCallback, TrainingArguments

from benchmarks import arms, harness

WARM_UP = 10


def examples(workload: dict[str, Any], vocabulary: int) -> list[dict[str, Tensor]]:
    """Lengths are log-normal, as those of chats roughly are."""
    generator = torch.Generator().manual_seed(0)
    spread = torch.randn(workload["steps"] * workload["batch"], generator=generator).mul(0.7).exp()
    rows = []
    for length in (workload["median"] * spread).clamp(16, workload["longest"]).long().tolist():
        tokens = torch.randint(10, vocabulary, (length,), generator=generator)
        labels = tokens.masked_fill(torch.arange(length) < workload["prompt_share"] * length, -100)
        rows.append({"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels})
    return rows


def collate(rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {key: pad_sequence([row[key] for row in rows], True, -100 if key == "labels" else 0) for key in rows[0]}


class Watch(TrainerCallback):
    """After each step: the time, how many Triton kernels have been built, and the memory that is held."""

    def __init__(self) -> None:
        self.kernels, self.marks = 0, list[tuple[float, int, int]]()
        triton.knobs.runtime.jit_post_compile_hook = self.count

    def count(self, **_: Any) -> None:
        self.kernels += 1

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step in (WARM_UP, state.max_steps):
            torch.cuda.synchronize()
        self.marks.append((time.perf_counter(), self.kernels, torch.cuda.memory_allocated()))


def measure(workload: dict[str, Any], arm: str) -> dict[str, Any]:
    model, watch, size = arms.build(workload, arm), Watch(), workload["batch"]
    rows = examples(workload, model.config.vocab_size)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        order = {"per_device_train_batch_size": size, "train_sampling_strategy": "sequential", "num_train_epochs": 1}
        settings = TrainingArguments(folder, bf16=True, learning_rate=1e-5, **order, **quiet)
        loss = Trainer(model, settings, collate, rows, callbacks=[watch]).train().training_loss
    seconds, kernels, growth = (
        end - start for start, end in zip(watch.marks[WARM_UP - 1], watch.marks[-1], strict=True)
    )
    return {
        "tokens_per_s": round(sum(len(row["labels"]) for row in rows[WARM_UP * size :]) / seconds),
        "peak_gib": harness.peak_gib(),
        "late_kernels": kernels,
        "growth_mib": round(growth / 2**20, 1),
        "last_loss": loss,
    }
