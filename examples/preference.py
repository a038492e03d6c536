"""Train a LoRA adapter on preferences, in a DPO loop written out on liger_patch's token_logprobs."""

import argparse
import itertools
import random
import sys
from pathlib import Path
from typing import Any

import peft
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DataCollatorForSeq2Seq, set_seed

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # run as a script, this file is in no package

from examples.common import ON_GPU, above_zero
from examples.data import Sample, from_pair, read_pairs, require_two
from examples.lora_chat import Row, adapter_parser, encode, load_tokenizer, run
from liger_patch import AutoLigerModel, ops

Batch = dict[str, Tensor]  # each chosen answer, and in the next row its rejected one


def parse_arguments() -> argparse.Namespace:
    parser = adapter_parser(__doc__, 'JSONL or JSON with "prompt", "chosen" and "rejected"; else sums', "preference")
    parser.add_argument("--learning-rate", type=above_zero, default=1e-4, help="constant")
    parser.add_argument("--beta", type=above_zero, default=0.1, help="higher keeps the model nearer to the reference")
    return parser.parse_args()


def sums() -> list[tuple[Sample, Sample]]:
    """Both answers are right, and the terse one is preferred."""
    pairs = []
    for a, b in itertools.product(range(2, 20), repeat=2):
        terse, wordy = f"{a + b}.", f"What a great question! The sum of {a} and {b} is {a + b}."
        record = {"prompt": f"What is {a} plus {b}?", "chosen": terse, "rejected": wordy}
        pairs.append(from_pair(f"the sum of {a} and {b}", record))
    return pairs


def encode_pairs(pairs: list[tuple[Sample, Sample]], tokenizer: Any, length: int) -> list[tuple[Row, Row]]:
    rows = [row for (row,) in encode([answer for pair in pairs for answer in pair], tokenizer, length)]
    return list(zip(rows[::2], rows[1::2], strict=True))


def collate(pairs: list[tuple[Row, Row]], tokenizer: Any, device: torch.device) -> Batch:
    return DataCollatorForSeq2Seq(tokenizer)([row for pair in pairs for row in pair]).to(device)


def answer_logprobs(model: Any, batch: Batch) -> Tensor:
    """The log-probability of each row's answer. The decoder is called alone, so that no logits are formed."""
    hidden = model.get_decoder()(batch["input_ids"], batch["attention_mask"], use_cache=False).last_hidden_state
    head, labels = model.get_output_embeddings(), batch["labels"][:, 1:]
    return ops.token_logprobs(hidden[:, :-1], head.weight, labels, bias=head.bias, **after_head(model.config)).sum(1)


def after_head(config: Any) -> dict[str, Any]:
    """What the model does to its logits: Gemma caps them, and Granite divides them."""
    if config.model_type not in ("paligemma", "gemma3"):  # these two ignore their language model's cap
        config = config.get_text_config()
    softcap = getattr(config, "final_logit_softcapping", None)
    return {"softcap": softcap, "temperature": getattr(config, "logits_scaling", 1.0)}


def dpo_losses(model: Any, batch: Batch, beta: float) -> Tensor:
    """One for each pair. The reference is the same model with its adapter disabled."""
    with torch.no_grad(), model.disable_adapter():
        reference = answer_logprobs(model, batch)
    rewards = beta * (answer_logprobs(model, batch) - reference)
    return -F.logsigmoid(rewards[::2] - rewards[1::2])


def train(args: argparse.Namespace) -> tuple[float, float]:
    """The held-out loss before and after."""
    pairs = read_pairs(args.data) if args.data else sums()
    require_two(args.data, pairs)
    tokenizer = load_tokenizer(args.model, args.pad_token)
    encoded, draw = encode_pairs(pairs, tokenizer, args.length), random.Random(0)
    draw.shuffle(encoded)
    count = max(1, min(len(encoded) // 10, 4 * args.batch_size))
    held_out, training = encoded[:count], encoded[count:]

    set_seed(0)
    dtype = torch.bfloat16 if ON_GPU and torch.cuda.is_bf16_supported() else torch.float32
    # Padding is dropped only in calls with labels, unless "always" says that the loss reads no padded position.
    model = AutoLigerModel.from_pretrained(args.model, dtype=dtype, padding_free="always")
    # "all-linear" leaves out the head, whose adapter token_logprobs would not see.
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", r=args.rank, lora_alpha=2 * args.rank
    )
    model = peft.get_peft_model(model, adapters).to("cuda" if ON_GPU else "cpu")
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], args.learning_rate)

    def losses(some: list[tuple[Row, Row]]) -> Tensor:
        with torch.autocast(model.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            return dpo_losses(model, collate(some, tokenizer, model.device), args.beta)

    @torch.no_grad()
    def evaluate() -> float:
        model.eval()
        parts = [losses(held_out[start : start + args.batch_size]) for start in range(0, count, args.batch_size)]
        return torch.cat(parts).mean().item()

    before = evaluate()
    model.train()
    for step in range(1, args.steps + 1):
        loss = losses(draw.sample(training, min(args.batch_size, len(training)))).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % max(1, args.steps // 10) == 0:
            print(f"step {step:4}  loss {loss.item():.3f}")
    model.save_pretrained(args.output)
    return before, evaluate()


def main() -> None:
    run("preference", parse_arguments(), train)


if __name__ == "__main__":
    main()
