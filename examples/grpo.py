"""GRPO with TRL on sums of two numbers. `patch(model)` speeds up both the sampling and the update."""

import argparse
import random
import re
import sys
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # run as a script, this file is in no package

from examples.common import ON_GPU, as_dataset, model_parser, positive, read_tokenizer, training_run
from liger_patch import patch, report

GROUP = 8  # answers to each question


def question(a: int, b: int) -> dict[str, Any]:
    return {"prompt": [{"role": "user", "content": f"What is {a} + {b}? Answer with the number alone."}], "sum": a + b}


def reward(completions: list[Any], **columns: Any) -> list[float]:
    """1 if the last number is right, and a little less for each word."""
    texts = [each[0]["content"] for each in completions]
    right = [re.findall(r"\d+", text)[-1:] == [str(total)] for text, total in zip(texts, columns["sum"], strict=True)]
    return [correct - 0.02 * len(text.split()) for correct, text in zip(right, texts, strict=True)]


def train(args: argparse.Namespace) -> None:
    tokenizer, draw = read_tokenizer(args.model), random.Random(0).randrange
    bf16 = ON_GPU and torch.cuda.is_bf16_supported()
    model = patch(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16 if bf16 else torch.float32))
    settings = {"num_generations": GROUP, "per_device_train_batch_size": GROUP * args.batch_size}
    settings |= {"max_steps": args.steps, "max_completion_length": 16, "logging_steps": max(1, args.steps // 10)}
    trainer = GRPOTrainer(
        model,
        reward,
        GRPOConfig(args.output, **settings, learning_rate=1e-4, bf16=bf16, use_cpu=not ON_GPU, save_strategy="no"),
        as_dataset([question(draw(50), draw(50)) for _ in range(args.steps * args.batch_size)]),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
    )
    trainer.train()
    trainer.save_model()
    print(f"{report(model)}\nSaved to {args.output}.")


def main() -> None:
    parser = model_parser(__doc__)
    parser.add_argument("--output", type=Path, default=Path("output/grpo"), help="where the adapter goes")
    parser.add_argument("--steps", type=positive, default=60 if ON_GPU else 5, help="optimizer steps")
    parser.add_argument("--batch-size", type=positive, default=4 if ON_GPU else 1, help="questions a step")
    args = parser.parse_args()
    with training_run("grpo", args):
        train(args)


if __name__ == "__main__":
    main()
