"""Fine-tune a causal language model with transformers' Trainer, on liger_patch's kernels."""

import argparse
import concurrent.futures
import multiprocessing
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import psutil
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # run as a script, this file is in no package

from examples.common import (
    DEFAULT_MODEL,
    ON_GPU,
    not_negative,
    read_config,
    read_tokenizer,
    training_parser,
    training_run,
)
from examples.data import Sample, read_text, read_text_or_samples, tokenize
from liger_patch import AutoLigerModel, report

# The default model's architecture, written out so that --from-scratch needs no network.
DEFAULT_ARCHITECTURE = {
    "model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
    "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True, "max_position_embeddings": 8192,
}  # fmt: skip


def text_parser(description: str | None, output: str, steps: int, batch_size: int) -> argparse.ArgumentParser:
    data = 'prose, or .jsonl or .json with "text", "messages", or "prompt" and "completion"; else the Python reference'
    length = 1024 if ON_GPU else 256
    parser = training_parser(description, data=data, output=output, steps=steps, batch_size=batch_size, length=length)
    parser.add_argument("--as-text", action="store_true", help="train on --data as it is, whatever its format")
    parser.add_argument("--learning-rate", type=not_negative, help="else 5e-5, or 5e-4 from scratch")
    parser.add_argument("--from-scratch", action="store_true", help="fresh weights, and a tokenizer made from the data")
    return parser


def parse_arguments() -> argparse.Namespace:
    parser = text_parser(__doc__, "finetuned", steps=40 if ON_GPU else 20, batch_size=8 if ON_GPU else 2)
    parser.add_argument("--compare", action="store_true", help="also train the stock model, and print both")
    return parser.parse_args()


def learning_rate(args: argparse.Namespace) -> float:
    return (5e-4 if args.from_scratch else 5e-5) if args.learning_rate is None else args.learning_rate


def read_documents(path: Path | None, as_text: bool = False) -> list[Sample]:
    if path is None:
        return [Sample("the Python reference", text) for text in dict.fromkeys(topics.values())]
    return [Sample(str(path), read_text(path, any_name=True))] if as_text else read_text_or_samples(path)


def load_config(args: argparse.Namespace) -> Any:
    if args.from_scratch and args.model == DEFAULT_MODEL:
        return AutoConfig.for_model(**DEFAULT_ARCHITECTURE)
    return read_config(args.model)


def load_tokenizer(args: argparse.Namespace, config: Any, documents: list[Sample]) -> Any:
    if not args.from_scratch:
        return read_tokenizer(args.model)
    learnt, texts = ByteLevelBPETokenizer(), [document.text for document in documents]
    learnt.train_from_iterator(texts, min(config.vocab_size, 8192), show_progress=False, special_tokens=["<end>"])
    config.vocab_size = max(config.vocab_size, learnt.get_vocab_size())
    config.eos_token_id, config.bos_token_id, config.pad_token_id = 0, None, None
    return transformers.PreTrainedTokenizerFast(tokenizer_object=learnt._tokenizer, eos_token="<end>")


def cut_into_rows(documents: list[Sample], tokenizer: Any, length: int) -> list[dict[str, list[int]]]:
    tokens = [token for document in documents for token in tokenize(document, tokenizer)]
    if len(tokens) < 2 * length or length < 2:
        raise ValueError(f"the data has {len(tokens)} tokens; --length must be from 2 to half of that, not {length}")
    rows = [tokens[start : start + length] for start in range(0, len(tokens) - length + 1, length)]
    return [{"input_ids": row, "labels": row} for row in rows]


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.start)


def process_peak() -> int:
    """The most memory that this process has held, in bytes."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource  # which Windows lacks

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def train(args: argparse.Namespace, patched: bool) -> dict[str, float]:
    documents = read_documents(args.data, args.as_text)
    config = load_config(args)
    tokenizer = load_tokenizer(args, config, documents)
    rows = cut_into_rows(documents, tokenizer, args.length)
    held_out = max(1, min(len(rows) // 20, 4 * args.batch_size))
    trained = rows[:-held_out]
    if len(trained) > args.batch_size:  # whole batches only, so that every step is the same work
        trained = trained[: len(trained) // args.batch_size * args.batch_size]

    transformers.set_seed(0)
    auto = AutoLigerModel if patched else AutoModelForCausalLM  # the one line that differs
    loading: dict[str, Any] = {"dtype": torch.float32}
    if getattr(config, "attn_logit_softcapping", None):
        loading["attn_implementation"] = "eager"  # stock SDPA would drop the cap
    model = auto.from_config(config, **loading) if args.from_scratch else auto.from_pretrained(args.model, **loading)

    settings = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        per_device_eval_batch_size=args.batch_size,
        learning_rate=learning_rate(args),
        warmup_steps=args.steps // 10,
        logging_steps=max(1, args.steps // 10),
        bf16=ON_GPU and torch.cuda.is_bf16_supported(),
        dataloader_pin_memory=ON_GPU,
        save_strategy="no",
        report_to="none",
    )
    stopwatch = Stopwatch()
    trainer = Trainer(model, settings, train_dataset=trained, eval_dataset=rows[-held_out:], callbacks=[stopwatch])
    if patched:
        print(report(model))
    before = trainer.evaluate()["eval_loss"]
    training_loss = trainer.train().training_loss
    after = trainer.evaluate()["eval_loss"]
    if patched:
        trainer.save_model()
        tokenizer.save_pretrained(args.output)
    typical_step = sorted(stopwatch.seconds)[(len(stopwatch.seconds) - 1) // 2]
    return {
        "tokens/s": min(args.batch_size, len(trained)) * args.length / typical_step,
        "peak GiB": (torch.cuda.max_memory_reserved() if ON_GPU else process_peak()) / 2**30,
        "mean training loss": training_loss,
        "held-out loss before": before,
        "held-out loss after": after,
    }


def train_apart(args: argparse.Namespace, patched: bool) -> dict[str, float]:
    """In a process of its own, so that its peak memory is its own."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(train, args, patched).result()


def main() -> None:
    args = parse_arguments()
    with training_run("finetune", args):
        results = {"liger_patch": (train_apart if args.compare else train)(args, True)}
        if args.compare:
            results["stock"] = train_apart(args, False)
    print(f"\n{'':<22}" + "".join(f"{arm:>14}" for arm in results))
    for name in results["liger_patch"]:
        digits = 0 if name == "tokens/s" else 3
        print(f"{name:<22}" + "".join(f"{figures[name]:>14,.{digits}f}" for figures in results.values()))
    print(f"\nSaved to {args.output}; stock transformers loads it with AutoModelForCausalLM.from_pretrained.")


if __name__ == "__main__":
    main()
