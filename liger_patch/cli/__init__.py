"""The `liger-patch` command. torch and transformers are imported late, since `env` has to work without them."""

import argparse
import contextlib
import json
import math
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from liger_patch import versions
from liger_patch.cli import environment, text

OK, MISMATCH, BAD_USAGE, UNFINISHED = range(4)  # argparse also exits with 2


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    with contextlib.redirect_stdout(sys.stderr):  # libraries print too
        try:
            status, result = _check(args) if args.command == "check" else (OK, environment.describe())
        except Exception as error:  # Python's own status for it would read as a mismatch
            traceback.print_exc()
            status, result = UNFINISHED, {"error": f"{type(error).__name__}: {error}"}
    if "error" in result:
        print(f"liger-patch: error: {result['error']}", file=sys.stderr)
    if args.json:
        print(json.dumps(_finite(result), indent=2))
    elif "error" not in result:
        print(text.of_check(result) if args.command == "check" else text.of_environment(result))
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="liger-patch", description="Try liger_patch on your own model and machine.")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser(
        "check",
        help="compare a patched model with the stock one",
        description="Show what is patched, compare loss and gradients with stock, and on a GPU time a training step.",
        epilog="Exit status: 0 match, 1 mismatch, 2 bad usage, 3 the check could not finish.",
        allow_abbrev=False,
    )
    check.add_argument("model", metavar="MODEL", help="a hub name, a folder or a config.json")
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
    env = commands.add_parser("env", help="print what a bug report needs", allow_abbrev=False)
    for command in (check, env):
        command.add_argument("--json", action="store_true", help="print JSON, and nothing else, on stdout")
    return parser


def _at_least(least: int) -> Callable[[str], int]:
    def parse(given: str) -> int:
        if not given.isdecimal() or int(given) < least:
            raise argparse.ArgumentTypeError(f"got {given!r}; expected a whole number, {least} or more")
        return int(given)

    return parse


def _check(args: argparse.Namespace) -> tuple[int, dict[str, Any]]:
    start = time.monotonic()

    def progress(message: str) -> None:
        print(f"[{time.monotonic() - start:4.0f} s] {message}", file=sys.stderr, flush=True)

    progress("importing torch and transformers")
    try:
        versions.require("torch", "transformers")
        from liger_patch.hf import check
    except Exception as error:
        return UNFINISHED, {"error": f"importing failed with {type(error).__name__}: {error}; see `liger-patch env`"}
    try:
        result = check.run(args.model, args.fresh, args.layers, args.length, args.dtype, progress)
    except check.BadInput as error:
        return BAD_USAGE, {"error": str(error)}
    except check.Unfinished as error:
        return UNFINISHED, {"error": str(error)}
    return OK if result["match"] else MISMATCH, result


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
