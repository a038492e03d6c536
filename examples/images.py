"""LoRA on a vision-language model, with `Trainer`. The one line that is ours is `patch(model)`."""

import argparse
import functools
import itertools
import operator
import random
import sys
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
from PIL import Image, ImageDraw, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer, TrainingArguments

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # run as a script, this file is in no package

from examples.common import ON_GPU, read_config, training_run
from examples.data import read_records
from examples.lora_chat import adapter_parser
from liger_patch import patch, report

LINEARS = r".*language_model.*\.(q|k|v|o|gate|up|down)_proj"  # so the vision tower stays frozen


class Example(NamedTuple):
    image: Any  # a picture, or the path of one
    prompt: str
    completion: str


def shapes(count: int = 256) -> list[Example]:
    examples, chance = [], random.Random(0)
    for _ in range(count):
        colour, shape = chance.choice(["red", "green", "blue", "orange"]), chance.choice(["circle", "square"])
        image, (x, y) = Image.new("RGB", (256, 256), "white"), chance.choices(range(160), k=2)
        pen = ImageDraw.Draw(image)
        (pen.ellipse if shape == "circle" else pen.rectangle)((x, y, x + 96, y + 96), colour)
        examples.append(Example(image, "What is this?", f"shape={shape} colour={colour}"))
    return examples


def read_examples(path: Path) -> list[Example]:
    examples = []
    for place, record in read_records(path):
        if not all(isinstance(record.get(name), str) for name in Example._fields):
            raise ValueError(f'{place}: expected the strings "image", "prompt" and "completion"')
        if not (image := path.parent / record["image"]).is_file():
            raise ValueError(f"{place}: there is no file {image}")
        examples.append(Example(image, record["prompt"], record["completion"]))
    return examples


def collate(processor: Any, length: int, examples: list[Example]) -> Any:
    """Padded on the right, with labels on the answers alone."""
    texts, answers, images = [], [], []
    for image, prompt, completion in examples:
        question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
        answer = {"role": "assistant", "content": [{"type": "text", "text": completion}]}
        texts.append(processor.apply_chat_template([question, answer]))
        asked = processor.apply_chat_template([question], add_generation_prompt=True)
        # The answer starts where the two part, as a template may prompt with more than it keeps in the finished chat.
        whole, start = (processor.tokenizer.tokenize(text) for text in (texts[-1], asked))
        answers.append(len(whole) - sum(itertools.takewhile(bool, map(operator.eq, whole, start))))
        images.append([ImageOps.exif_transpose(Image.open(image) if isinstance(image, Path) else image).convert("RGB")])
    padded = {"padding": True, "padding_side": "right", "return_tensors": "pt"}
    batch = processor(text=texts, images=images, add_special_tokens=False, **padded)
    if (longest := batch.input_ids.shape[1]) > length:
        raise ValueError(f"an image and its text take {longest} tokens; use smaller images, or a larger --length")
    to_the_end = batch.attention_mask.flip(1).cumsum(1).flip(1)
    labelled = (to_the_end > 0) & (to_the_end <= torch.tensor(answers)[:, None])
    return {**batch, "labels": batch.input_ids.masked_fill(~labelled, -100)}


def train(args: argparse.Namespace) -> None:
    examples = read_examples(args.data) if args.data else shapes()
    if getattr(read_config(args.model), "vision_config", None) is None:
        raise ValueError(f"--model {args.model} takes no images; expected a vision-language model")
    processor = AutoProcessor.from_pretrained(args.model)
    processor.tokenizer.pad_token = args.pad_token or processor.tokenizer.pad_token

    bf16 = ON_GPU and torch.cuda.is_bf16_supported()
    model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.bfloat16 if bf16 else torch.float32)
    patch(model)

    settings = {"max_steps": args.steps, "per_device_train_batch_size": args.batch_size, "learning_rate": 3e-4}
    settings |= {"bf16": bf16, "use_cpu": not ON_GPU, "gradient_checkpointing": True, "logging_steps": 10}
    trainer = Trainer(
        peft.get_peft_model(model, peft.LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules=LINEARS)),
        TrainingArguments(args.output, **settings, remove_unused_columns=False, save_strategy="no"),
        data_collator=functools.partial(collate, processor, args.length),
        train_dataset=examples,
        processing_class=processor,
    )
    trainer.train()
    trainer.save_model()
    print(f"{report(model)}\nSaved to {args.output}.")


def main() -> None:
    data = 'JSONL or JSON with "image", a path from that file\'s folder, "prompt" and "completion"; else drawn shapes'
    parser = adapter_parser(__doc__, data, "images")
    parser.set_defaults(model="Qwen/Qwen3-VL-2B-Instruct")
    args = parser.parse_args()
    with training_run("images", args):
        train(args)


if __name__ == "__main__":
    main()
