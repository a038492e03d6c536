"""`liger-patch check`: its flags, and its result with an exit status."""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

from liger_patch import versions

OK, MISMATCH, BAD_USAGE, UNFINISHED = range(4)  # argparse also exits with 2


def add_parser(commands: Any) -> argparse.ArgumentParser:
    check = commands.add_parser(
        "check",
        help="compare a patched model with the stock one",
        description="Show what is patched, compare loss and gradients with stock, and on a GPU time a training step.",
        epilog="Exit status: 0 match, 1 mismatch, 2 bad usage, 3 the check could not finish.",
        allow_abbrev=False,
    )
    check.add_argument(
        "model", metavar="MODEL", help="a model or a PEFT adapter: a hub name, a folder or a config file"
    )
    check.add_argument("--fresh", action="store_true", help="read the config alone, and use random weights")
    check.add_argument("--layers", type=_at_least(1), metavar="N", help="keep only the first N layers")
    check.add_argument(
        "--length", type=_at_least(8), metavar="N", help="tokens in a row (default: 512 on a GPU, 64 on a CPU)"
    )
    check.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="the dtype you train in (default: bfloat16 on a GPU, float32 on a CPU)",
    )
    tuning = check.add_argument_group("adapters and 4 bits")
    tuning.add_argument("--lora", action="store_true", help="train fresh LoRA on the linears and the experts")
    tuning.add_argument("--lora-rank", type=_at_least(1), metavar="N", help="its rank (default: 16); implies --lora")
    tuning.add_argument(
        "--4bit",
        dest="four_bit",
        action="store_true",
        help="load the weights in NF4, as QLoRA does; implies --lora unless MODEL is an adapter",
    )
    tuning.add_argument("--base", metavar="MODEL", help="an adapter's base model, in place of the one that it names")
    return check


def _at_least(least: int) -> Callable[[str], int]:
    def parse(given: str) -> int:
        if not given.isdecimal() or int(given) < least:
            raise argparse.ArgumentTypeError(f"got {given!r}; expected a whole number, {least} or more")
        return int(given)

    return parse


def run(args: argparse.Namespace) -> tuple[int, dict[str, Any]]:
    start = time.monotonic()

    def progress(message: str) -> None:
        print(f"[{time.monotonic() - start:4.0f} s] {message}", file=sys.stderr, flush=True)

    progress("importing torch and transformers")
    try:
        versions.require("torch", "transformers")
        from liger_patch.hf import check
    except Exception as error:
        return UNFINISHED, {"error": f"importing failed with {type(error).__name__}: {error}; see `liger-patch env`"}
    setup = check.Setup(args.model, args.fresh, args.layers, args.base, args.lora, args.lora_rank, args.four_bit)
    try:
        result = check.run(setup, args.length, args.dtype, progress)
    except check.BadInput as error:
        return BAD_USAGE, {"error": str(error)}
    except check.Unfinished as error:
        return UNFINISHED, {"error": str(error)}
    return OK if result["match"] else MISMATCH, result
