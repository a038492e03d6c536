"""Fine-tune on several GPUs with accelerate, on liger_patch's kernels.

    accelerate launch --config_file examples/fsdp2.yaml --num_processes 8 examples/distributed.py

With `--multi_gpu` in place of the config, it runs under DDP.
"""

import argparse
import itertools
import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # run as a script, this file is in no package

from examples.common import ON_GPU, training_run
from examples.finetune import cut_into_rows, learning_rate, load_config, load_tokenizer, read_documents, text_parser
from liger_patch import AutoLigerModel, report


def parse_arguments() -> argparse.Namespace:
    return text_parser(__doc__, "distributed", steps=20, batch_size=4 if ON_GPU else 1).parse_args()


def train(args: argparse.Namespace, accelerator: Accelerator) -> None:
    documents = read_documents(args.data, args.as_text)
    config = load_config(args)
    tokenizer = load_tokenizer(args, config, documents)
    rows = torch.tensor([row["input_ids"] for row in cut_into_rows(documents, tokenizer, args.length)])

    set_seed(0)
    # The model is patched here, before accelerate wraps or shards it. Nothing else differs from a stock script.
    if args.from_scratch:
        model = AutoLigerModel.from_config(config, dtype=torch.float32)
    else:
        model = AutoLigerModel.from_pretrained(args.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate(args))
    loader = DataLoader(list(rows), args.batch_size, shuffle=True)  # type: ignore[arg-type,var-annotated]
    model, optimizer, loader = accelerator.prepare(model.train(), optimizer, loader)
    accelerator.print(f"{accelerator.num_processes} processes, {accelerator.distributed_type.value}\n{report(model)}")

    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, tokens in enumerate(itertools.islice(batches, args.steps), 1):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(f"step {step:>4}  loss {accelerator.reduce(loss.detach(), 'mean').item():.3f}")

    weights = accelerator.get_state_dict(model)  # every process takes part in gathering them
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(args.output, state_dict=weights)
        tokenizer.save_pretrained(args.output)
        print(f"Saved to {args.output}; stock transformers loads it with AutoModelForCausalLM.from_pretrained.")


def main() -> None:
    args = parse_arguments()
    if not ON_GPU:  # accelerate joins CPU processes only when told to, and then uses DDP whatever the config says
        os.environ["ACCELERATE_USE_CPU"] = "true"
    accelerator = Accelerator(cpu=not ON_GPU)
    with training_run("distributed", args):
        train(args, accelerator)
    accelerator.end_training()


if __name__ == "__main__":
    main()
