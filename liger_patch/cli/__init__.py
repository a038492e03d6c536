"""The `liger-patch` command. torch and transformers are imported late, since `env` has to work without them."""

import argparse
import contextlib
import json
import math
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from liger_patch.cli import check, environment, run, text
from liger_patch.cli.check import OK, UNFINISHED


def main(arguments: Sequence[str] | None = None) -> int:
    args, strangers = (parser := _parser()).parse_known_args(arguments)
    if args.command == "run":
        run.run(args, strangers)
    if strangers:
        parser.error(f"unrecognized arguments: {' '.join(strangers)}")
    with contextlib.redirect_stdout(sys.stderr):  # libraries print too
        try:
            status, result = check.run(args) if args.command == "check" else (OK, environment.describe())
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
    parser = argparse.ArgumentParser(prog="liger-patch", description="Run a program patched, or check a model first.")
    version = environment.version("liger-patch") or "(not installed: run from a checkout)"
    parser.add_argument("--version", action="version", version=f"liger-patch {version}")
    commands = parser.add_subparsers(dest="command", required=True)
    run.add_parser(commands)
    checking = check.add_parser(commands)
    env = commands.add_parser("env", help="print what a bug report needs", allow_abbrev=False)
    for command in (checking, env):
        command.add_argument("--json", action="store_true", help="print JSON, and nothing else, on stdout")
    return parser


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
