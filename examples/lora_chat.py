"""Train a LoRA adapter on chats with PEFT and transformers' Trainer, on liger_patch's kernels."""

import argparse
import random
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments, set_seed

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # run as a script, this file is in no package

from examples.common import ON_GPU, not_negative, positive, read_tokenizer, training_parser, training_run
from examples.data import Chat, Sample, blaming, from_chat, read_samples, require_every_role, require_two, tokenize
from liger_patch import AutoLigerModel, report

Row = dict[str, list[int]]


def adapter_parser(description: str | None, data: str, output: str) -> argparse.ArgumentParser:
    steps, batch_size = (60, 8) if ON_GPU else (20, 2)
    parser = training_parser(description, data=data, output=output, steps=steps, batch_size=batch_size, length=1024)
    parser.add_argument("--rank", type=positive, default=16, help="of the adapters; alpha is twice this")
    parser.add_argument("--pad-token", help="a token to pad with, for a tokenizer that names none")
    return parser


def parse_arguments() -> argparse.Namespace:
    data = 'JSONL or JSON with "messages", "prompt" and "completion", or "text"; else the Python reference'
    parser = adapter_parser(__doc__, data, "adapter")
    parser.add_argument("--learning-rate", type=not_negative, default=3e-4, help="at its peak")
    parser.add_argument("--dropout", type=float, default=0.0, help="on the adapters' inputs")
    parser.add_argument("--checkpointing", action="store_true", help="recompute activations, to save memory")
    args = parser.parse_args()
    if not 0 <= args.dropout < 1:
        parser.error(f"argument --dropout: expected at least 0 and less than 1, got {args.dropout}")
    return args


def python_chats() -> list[Sample]:
    """Chats of two exchanges, whose answers are paragraphs of the language reference."""
    chats = []
    for text in dict.fromkeys(topics.values()):
        title, paragraphs = text.split("\n")[0], [" ".join(p.split()) for p in text.split("\n\n") if p[:1].isupper()]
        prose = [paragraph for paragraph in paragraphs if paragraph.endswith(".") and 80 < len(paragraph) < 400]
        for part, (first, second) in enumerate(zip(prose[:6:2], prose[1::2], strict=False), 1):
            turns = (f"Quote the Python reference on this: {title}", first, "Go on.", second)
            roles = ("user", "assistant") * 2
            chat = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=True)]
            chats.append(from_chat(f"the Python reference, {title}, part {part}", chat))
    return chats


def read_chats(path: Path) -> list[Sample]:
    samples = [sample for sample in read_samples(path) if sample.chat or sample.text.strip()]
    require_two(path, samples)
    return samples


def load_tokenizer(model: str, pad_token: str | None) -> Any:
    tokenizer = read_tokenizer(model)
    if (pad_token := pad_token or tokenizer.pad_token) is None:
        raise ValueError(f"the tokenizer of {model} has no pad token; pass --pad-token, such as its end-of-text token")
    if pad_token not in tokenizer.get_vocab():
        raise ValueError(f"--pad-token is {pad_token!r}, which is not a token of {model}")
    tokenizer.pad_token, tokenizer.padding_side = pad_token, "right"
    return tokenizer


def last_answer(chat: Chat, tokenizer: Any, specials: list[str]) -> tuple[str, int]:
    """A chat's text through its last end-of-turn token, and where in that text the model would start to write."""

    def render(turns: Chat, prompting: bool = False) -> str:
        return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=prompting)

    text, prompt, mark = render(chat), render(chat[:-1], prompting=True), "\ue000"  # a private-use character
    head, marked, tail = render([*chat[:-1], chat[-1] | {"content": mark}]).rpartition(mark)
    if not (marked and text.startswith(prompt) and text.endswith(tail)):
        raise ValueError("the chat template does not write an answer after its generation prompt; cannot label it")
    if prompt == render(chat[:-1]) and head[len(prompt) :].strip():
        raise ValueError("the chat template has no generation prompt, so its header cannot be told from the answer")
    # What follows the end-of-turn token, often a newline, is the template's and not the model's.
    closing = min((tail.index(token) + len(token) for token in specials if token in tail), default=len(tail))
    return text[: len(text) - len(tail) + closing], len(prompt)


def label(sample: Sample, tokenizer: Any, specials: list[str]) -> list[Row]:
    """Label each answer once, after the very text that would prompt it.

    That is one row, unless the template rewrites earlier turns, as Qwen3's drops their reasoning. An answer that does
    not appear in the longer text as it was written gets a row of its own. Plain text is labelled throughout.
    """
    if not (chat := sample.chat):
        tokens = tokenize(sample, tokenizer)
        return [{"input_ids": tokens, "labels": tokens}]
    require_every_role(chat, tokenizer)
    answers: dict[str, list[tuple[int, int]]] = {}  # from a row's text to its answers' ranges of characters
    for count in range(len(chat), sample.prompt_turns, -1):
        if chat[count - 1]["role"] == "assistant":
            text, start = last_answer(chat[:count], tokenizer, specials)
            answers.setdefault(next((t for t in answers if t.startswith(text)), text), []).append((start, len(text)))
    rows = []
    for text, ranges in answers.items():
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        labels = [
            token if any(start < right and left < end for start, end in ranges) else -100
            for token, (left, right) in zip(encoded.input_ids, encoded.offset_mapping, strict=True)
        ]
        rows.append({"input_ids": encoded.input_ids, "labels": labels})
    return rows


def encode(chats: list[Sample], tokenizer: Any, length: int) -> list[list[Row]]:
    """Each chat's rows, cut at `length`."""
    if not tokenizer.chat_template and any(sample.chat for sample in chats):
        raise ValueError(f"{tokenizer.name_or_path} has no chat template; choose an instruction-tuned model")
    specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    encoded, shortened = [], 0
    for chat in chats:
        with blaming(chat.place):
            rows = label(chat, tokenizer, specials)
        shortened += any(len(row["labels"]) > length for row in rows)
        rows = [{key: row[key][:length] for key in row} for row in rows if set(row["labels"][1:length]) - {-100}]
        if not rows:
            raise ValueError(f"{chat.place}: no answer starts within --length {length}; raise it, or drop this chat")
        encoded.append(rows)
    if shortened:
        print(f"{shortened} of {len(chats)} chats lose their ends to --length {length}")
    return encoded


def train(args: argparse.Namespace) -> tuple[float, float]:
    """The held-out loss before and after."""
    chats = read_chats(args.data) if args.data else python_chats()
    tokenizer = load_tokenizer(args.model, args.pad_token)
    encoded = encode(chats, tokenizer, args.length)
    random.Random(0).shuffle(encoded)
    held_out = max(1, min(len(encoded) // 10, 4 * args.batch_size))  # whole chats, since their rows overlap

    set_seed(0)
    bf16 = ON_GPU and torch.cuda.is_bf16_supported()
    model = AutoLigerModel.from_pretrained(args.model, dtype=torch.bfloat16 if bf16 else torch.float32)
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM",
        target_modules="all-linear",
        r=args.rank,
        lora_alpha=2 * args.rank,
        lora_dropout=args.dropout,
    )
    model = peft.get_peft_model(model, adapters)
    settings = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        per_device_eval_batch_size=args.batch_size,
        learning_rate=args.learning_rate,
        warmup_steps=args.steps // 10,
        logging_steps=max(1, args.steps // 10),
        gradient_checkpointing=args.checkpointing,
        bf16=bf16,
        dataloader_pin_memory=ON_GPU,
        save_strategy="no",
        report_to="none",
    )
    trainer = Trainer(
        model,
        settings,
        data_collator=DataCollatorForSeq2Seq(tokenizer),  # ordinary padding, which the patched model skips
        train_dataset=[row for rows in encoded[held_out:] for row in rows],
        eval_dataset=[row for rows in encoded[:held_out] for row in rows],
    )
    print(report(model))
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    model.save_pretrained(args.output)
    return before, trainer.evaluate()["eval_loss"]


def run(script: str, args: argparse.Namespace, train: Callable[[argparse.Namespace], tuple[float, float]]) -> None:
    with training_run(script, args):
        before, after = train(args)
    print(f"\nheld-out loss before {before:.3f}\nheld-out loss after  {after:.3f}")
    print(f"\nSaved to {args.output}; stock PEFT loads it with PeftModel.from_pretrained.")


def main() -> None:
    run("lora_chat", parse_arguments(), train)


if __name__ == "__main__":
    main()
