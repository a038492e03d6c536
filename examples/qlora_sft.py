"""QLoRA with TRL's SFTTrainer. The one line that is ours is `patch(model)`."""

import argparse
import sys
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # run as a script, this file is in no package

from examples.common import ON_GPU, as_dataset, training_run
from examples.lora_chat import adapter_parser, load_tokenizer, python_chats, read_chats
from liger_patch import patch, report


def train(args: argparse.Namespace) -> None:
    samples = read_chats(args.data) if args.data else python_chats()
    tokenizer = load_tokenizer(args.model, args.pad_token)
    if textual := [sample.place for sample in samples if not sample.chat]:
        raise ValueError(f"{textual[0]}: expected a chat, and found plain text; lora_chat.py takes both")

    bf16 = ON_GPU and torch.cuda.is_bf16_supported()
    dtype = torch.bfloat16 if bf16 else torch.float32
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, quantization_config=nf4)
    patch(model)

    sizes = {"max_steps": args.steps, "per_device_train_batch_size": args.batch_size, "max_length": args.length}
    trainer = SFTTrainer(
        model,
        SFTConfig(args.output, **sizes, learning_rate=3e-4, bf16=bf16, use_cpu=not ON_GPU, save_strategy="no"),
        train_dataset=as_dataset([{"messages": sample.chat} for sample in samples]),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear"),
    )
    trainer.train()
    trainer.save_model()
    print(f"{report(model)}\nSaved to {args.output}.")


def main() -> None:
    data = 'JSONL or JSON with "messages", or "prompt" and "completion"; else the Python reference'
    args = adapter_parser(__doc__, data, "qlora").parse_args()
    with training_run("qlora_sft", args):
        train(args)


if __name__ == "__main__":
    main()
