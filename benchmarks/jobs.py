"""Whole jobs through TRL's trainers, as people run them.

A checkpoint of random weights is loaded with `from_pretrained` and trained with the trainer's defaults: gradient
checkpointing, fused AdamW and clipping, and here logging at every step. Our arm adds `patch(model)` and nothing else.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedTokenizerFast, TrainerCallback

import liger_patch
from benchmarks import harness, image_job, turns

Job = dict[str, Any]
WARM_UP, STEPS = 3, 7  # and for our arm one more, under the profiler
FEWEST_STEPS, ENOUGH_SECONDS = 3, 12  # a slow arm stops once it has been timed for both
SHRINKING = 3  # tokens a step, so that no shape repeats
ANSWERS: dict[str, dict[str, float]] = {"sft": {"completion": 1}, "dpo": {"chosen": 1, "rejected": 0.75}, "grpo": {}}
LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
DELTA_LINEARS = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # the tests run tiny jobs on a CPU
_WRITING = threading.Lock()  # arms that start side by side need the same checkpoint


def auto_class(job: Job) -> Any:
    return image_job.AUTO_CLASS if "image_patches" in job else AutoModelForCausalLM


def stamp_of(job: Job) -> Path:
    """The last file written to the job's checkpoint. It holds the model's settings."""
    return Path(tempfile.gettempdir(), "liger-jobs", job["model"], "written.json")


def is_written(job: Job) -> bool:
    stamp = stamp_of(job)
    return stamp.exists() and json.loads(stamp.read_text()) == harness.WORKLOADS["models"][job["model"]]


def checkpoint(job: Job) -> Path:
    """Written once to the temporary folder, and shared by the arms."""
    folder = stamp_of(job).parent
    if is_written(job):
        return folder
    config = harness.config_of(job["model"], pad_token_id=0, bos_token_id=1, eos_token_id=2)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        auto_class(job).from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    vocabulary = config.get_text_config().vocab_size
    words = Tokenizer(models.WordLevel({f"<{index}>": index for index in range(vocabulary)}, "<0>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<0>", bos_token="<1>", eos_token="<2>")
    tokenizer.save_pretrained(folder)
    stamp_of(job).write_text(json.dumps(harness.WORKLOADS["models"][job["model"]]))
    return folder


def targets(job: Job) -> dict[str, list[str]]:
    if job.get("lora_on_experts"):
        return {"target_modules": LINEARS[:4], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    return {"target_modules": LINEARS + (DELTA_LINEARS if "qwen3.5" in job["model"] else [])}


def load(job: Job, arm: str) -> Any:
    folder, rank = str(checkpoint(job)), job.get("lora_rank")
    if arm == "unsloth":
        from unsloth import FastLanguageModel

        if "gemma-4" in job["model"]:
            harness.let_unsloth_probe()
        how = {"load_in_4bit": job.get("bits") == 4, "full_finetuning": not rank, "dtype": torch.bfloat16}
        model, _ = FastLanguageModel.from_pretrained(folder, max_seq_length=2048, **how)
        return FastLanguageModel.get_peft_model(model, r=rank, lora_alpha=rank, **targets(job)) if rank else model
    if arm != "ours" and "qwen3.5" in job["model"]:
        harness.let_fla_run()
    options: dict[str, Any] = {"dtype": torch.float32 if arm == "fp32" else torch.bfloat16, "device_map": DEVICE}
    if job.get("bits") == 4:
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype="bfloat16", **nf4)
    model = auto_class(job).from_pretrained(folder, **options)
    return liger_patch.patch(model) if arm == "ours" else model


def records(job: Job, vocabulary: int) -> list[dict[str, str]]:
    generator, rows = torch.Generator().manual_seed(0), []

    def text(tokens: int) -> str:
        drawn = torch.randint(10, vocabulary, (tokens,), generator=generator)
        return "".join(f" <{index}>" for index in drawn.tolist())

    for step in range(WARM_UP + STEPS + 1):
        for length in (each - SHRINKING * step for each in job["lengths"]):
            prompt = int(job.get("prompt_share", 1) * length)
            # The trainer adds an end token to each answer.
            ends = {name: text(int(share * (length - prompt)) - 1) for name, share in ANSWERS[job["trainer"]].items()}
            rows.append({"prompt": text(prompt)} | ends)
    return rows


def trainer_for(job: Job, arm: str, folder: str, watch: TrainerCallback) -> Any:
    import datasets
    import peft
    import trl

    model = load(job, arm)
    settings = {"output_dir": folder, "max_steps": WARM_UP + STEPS + 1, "logging_steps": 1, "use_cpu": DEVICE == "cpu"}
    settings |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_liger_kernel": arm == "liger"}
    # Unsloth replaces these two defaults, with 2 batches a step and an 8-bit optimizer.
    settings |= {"gradient_accumulation_steps": 1, "optim": "adamw_torch_fused", "bf16": arm != "fp32"}
    rank = job.get("lora_rank")
    adapters = peft.LoraConfig(r=rank, lora_alpha=rank, **targets(job)) if rank and arm != "unsloth" else None
    if job["trainer"] == "plain":
        model = model if adapters is None else peft.get_peft_model(model, adapters)
        return image_job.trainer(job, model, settings, SHRINKING, watch)
    settings["per_device_train_batch_size"] = len(job["lengths"]) * job.get("generations", 1)
    arguments: dict[str, Any] = {"processing_class": PreTrainedTokenizerFast.from_pretrained(checkpoint(job))}
    if job["trainer"] == "grpo":
        settings |= {"num_generations": job["generations"], "max_completion_length": job["new_tokens"]}
        settings["shuffle_dataset"] = False
        arguments["reward_funcs"] = lambda completion_ids, **_: [float(ids[0] % 7) for ids in completion_ids]
    else:
        settings |= {"max_length": None, "train_sampling_strategy": "sequential"}
    if adapters is not None:
        arguments["peft_config"] = adapters
    columns = datasets.table.InMemoryTable.from_pylist(records(job, model.config.vocab_size))
    data, name = datasets.Dataset(columns, fingerprint="0" * 16), job["trainer"].upper()
    config = getattr(trl, f"{name}Config")(**settings)
    return getattr(trl, f"{name}Trainer")(model, args=config, train_dataset=data, callbacks=[watch], **arguments)


class Watch(TrainerCallback):
    """The time at which each step was logged, which waits for the GPU; and the GPU's work in one further step."""

    def __init__(self, profiled: bool = True) -> None:
        self.times, self.peak_gib, self.profiled, self.timed = list[float](), 0.0, profiled, False
        self.profile = torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, DEVICE.upper())])

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.timed:
            return
        steps = len(self.times) - WARM_UP
        if steps == 0:
            turns.take()
        self.times.append(time.perf_counter())
        if steps == 0 and DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        if steps == STEPS or (steps >= FEWEST_STEPS and self.times[-1] - self.times[WARM_UP] > ENOUGH_SECONDS):
            self.timed, self.peak_gib = True, harness.peak_gib() if DEVICE == "cuda" else 0.0
            control.should_training_stop = not self.profiled
            if self.profiled:
                self.profile.start()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= self.timed

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self.profiled:
            self.profile.stop()

    def kernels(self) -> list[Any]:
        return [each for each in self.profile.events() if each.device_type == torch.autograd.DeviceType.CUDA]

    def busy_ms(self) -> float:
        """Kernels may overlap, so this is the length of their union."""
        total = reached = 0.0
        for start, end in sorted((each.time_range.start, each.time_range.end) for each in self.kernels()):
            total, reached = total + max(end - max(start, reached), 0), max(end, reached)
        return total / 1e3


def run(job: Job, arm: str, watch: Watch) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        (trainer := trainer_for(job, arm, folder, watch)).train()
    steps = [1e3 * (end - start) for start, end in itertools.pairwise(watch.times)]
    milliseconds = harness.percentiles(steps[WARM_UP:])
    result = {"ms": milliseconds, "slowest_ms": round(max(steps[WARM_UP:])), "peak_gib": watch.peak_gib}
    result |= {"timed_steps": len(steps) - WARM_UP, "first_step_s": round(steps[0] / 1e3, 1)}
    first = trainer.state.log_history[0]
    # With random weights every batch has the same loss, so only this shows that the arms did the same work.
    result["batches_per_step"] = round(first["epoch"] * (WARM_UP + STEPS + 1))
    if watch.profiled:
        result["busy_share"] = round(watch.busy_ms() / milliseconds[1], 2)
    # GRPO's loss is zero but for rounding, and its samples differ between the arms.
    return result | ({} if job["trainer"] == "grpo" else {"first_loss": first["loss"]})


def in_new_python(program: str, **variables: str) -> None:
    program = f"from benchmarks import turns; turns.join(); {program}"
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.stderr.write(done.stderr)
        raise RuntimeError(f"exit status {done.returncode}: " + done.stderr.strip().rpartition("\n")[2])


def measure(job: Job, arm: str) -> dict[str, Any]:
    """In a fresh process, with the compilers' caches empty. Unsloth asks to be imported before anything else."""
    with _WRITING:
        if not is_written(job):
            in_new_python(f"from benchmarks import jobs; jobs.checkpoint({job!r})")
    with tempfile.TemporaryDirectory() as cache:
        out, first = Path(cache, "result.json"), "import unsloth; " * (arm == "unsloth")
        call = f"json.dumps(jobs.run({job!r}, {arm!r}, jobs.Watch(profiled={arm == 'ours'})))"
        program = f"{first}import json; from benchmarks import jobs; print({call}, file=open({str(out)!r}, 'w'))"
        in_new_python(program, TRITON_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=cache)
        return json.loads(out.read_text())
