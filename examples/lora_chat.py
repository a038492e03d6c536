"""Train a LoRA adapter on chats with PEFT and transformers' Trainer, on liger_patch's kernels."""

import argparse
import random
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jinja2
import peft
import torch
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments, set_seed

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # run as a script, this file is in no package

from examples.common import DEFAULT_MODEL, ON_GPU, make_output_folder, positive, read_records
from liger_patch import AutoLigerModel, report

Chat = list[dict[str, Any]]
Row = dict[str, list[int]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--data", type=Path, help='JSONL or JSON with "messages" fields; else the Python reference')
    parser.add_argument("--output", type=Path, default=Path("output/adapter"), help="where the adapter goes")
    parser.add_argument("--steps", type=positive, default=60 if ON_GPU else 20, help="optimizer steps")
    parser.add_argument("--batch-size", type=positive, default=8 if ON_GPU else 2, help="sequences a step")
    parser.add_argument("--length", type=positive, default=1024, help="tokens at which a chat is cut")
    parser.add_argument("--learning-rate", type=float, default=3e-4, help="at its peak")
    parser.add_argument("--rank", type=positive, default=16, help="of the adapters; alpha is twice this")
    parser.add_argument("--dropout", type=float, default=0.0, help="on the adapters' inputs")
    parser.add_argument("--checkpointing", action="store_true", help="recompute activations, to save memory")
    parser.add_argument("--pad-token", help="a token to pad with, for a tokenizer that names none")
    args = parser.parse_args()
    if not 0 <= args.dropout < 1:
        parser.error(f"argument --dropout: expected at least 0 and less than 1, got {args.dropout}")
    return args


def python_chats() -> dict[str, Chat]:
    """Chats of two exchanges, whose answers are paragraphs of the language reference."""
    chats = {}
    for text in dict.fromkeys(topics.values()):
        title, paragraphs = text.split("\n")[0], [" ".join(p.split()) for p in text.split("\n\n") if p[:1].isupper()]
        prose = [paragraph for paragraph in paragraphs if paragraph.endswith(".") and 80 < len(paragraph) < 400]
        for part, (first, second) in enumerate(zip(prose[:6:2], prose[1::2], strict=False), 1):
            turns = (f"Quote the Python reference on this: {title}", first, "Go on.", second)
            chats[f"the Python reference, {title}, part {part}"] = [
                {"role": role, "content": turn} for role, turn in zip(("user", "assistant") * 2, turns, strict=True)
            ]
    return chats


def read_chats(path: Path) -> dict[str, Chat]:
    """By their place in the file."""
    chats = {}
    for place, record in read_records(path):
        if not (isinstance(record, dict) and isinstance(chat := record.get("messages"), list)):
            raise ValueError(f'{place}: expected an object with a list under "messages"')
        for number, turn in enumerate(chat, 1):
            if not (isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in ("role", "content"))):
                raise ValueError(f'{place}: message {number} needs a string under "role" and one under "content"')
        roles = [turn["role"] for turn in chat]
        if "assistant" not in roles or roles[0] == "assistant":
            raise ValueError(f'{place}: the roles are {roles}; expected a prompt and then an "assistant" turn')
        chats[place] = chat
    if len(chats) < 2:
        raise ValueError(f"{path}: found {len(chats)} chats; expected at least 2, as one is held out")
    return chats


def load_tokenizer(model: str, pad_token: str | None) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(model)
    if not tokenizer.chat_template:
        raise ValueError(f"the tokenizer of {model} has no chat template; choose an instruction-tuned model")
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


def label(chat: Chat, tokenizer: Any, specials: list[str]) -> list[Row]:
    """Label each answer once, after the very text that would prompt it.

    That is one row, unless the template rewrites earlier turns, as Qwen3's drops their reasoning. An answer that does
    not appear in the longer text as it was written gets a row of its own.
    """
    answers: dict[str, list[tuple[int, int]]] = {}  # from a row's text to its answers' ranges of characters
    for count in range(len(chat), 0, -1):
        if chat[count - 1]["role"] == "assistant":
            text, start = last_answer(chat[:count], tokenizer, specials)
            answers.setdefault(next((t for t in answers if t.startswith(text)), text), []).append((start, len(text)))
    rows = []
    for text, ranges in answers.items():
        tokens = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        labels = [
            token if any(start < right and left < end for start, end in ranges) else -100
            for token, (left, right) in zip(tokens.input_ids, tokens.offset_mapping, strict=True)
        ]
        rows.append({"input_ids": tokens.input_ids, "labels": labels})
    return rows


def encode(chats: dict[str, Chat], tokenizer: Any, length: int) -> list[list[Row]]:
    """Each chat's rows, cut at `length`."""
    specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    encoded, shortened = [], 0
    for place, chat in chats.items():
        try:
            rows = label(chat, tokenizer, specials)
        except (ValueError, jinja2.TemplateError) as error:
            raise ValueError(f"{place}: {error}") from None
        shortened += any(len(row["labels"]) > length for row in rows)
        rows = [{key: row[key][:length] for key in row} for row in rows if set(row["labels"][1:length]) - {-100}]
        if not rows:
            raise ValueError(f"{place}: no answer starts within --length {length}; raise it, or drop this chat")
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


def main() -> None:
    args = parse_arguments()
    try:
        make_output_folder(args.output, args.model)
        before, after = train(args)
    except (OSError, ValueError) as error:
        raise SystemExit(f"lora_chat: {error}") from None
    print(f"\nheld-out loss before {before:.3f}\nheld-out loss after  {after:.3f}")
    print(f"\nSaved to {args.output}; stock PEFT loads it with PeftModel.from_pretrained.")


if __name__ == "__main__":
    main()
