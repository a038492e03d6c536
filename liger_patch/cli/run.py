"""`liger-patch run`: its flags, and handing this process over to the program.

The command replaces itself with plain Python, so arguments, signals and the exit status are Python's own. The patch
travels in the environment (see `liger_patch.startup`), and so reaches the processes that the program starts.
"""

import argparse
import difflib
import errno
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, get_args

from liger_patch import startup
from liger_patch.startup import notes

_STARTUP = Path(startup.__file__).resolve().parent
_SCRIPTS = (".py", ".pyc", ".pyz", ".zip")
_TRUTHS = ("true", "false", "yes", "no", "on", "off", "1", "0")
_CAUSES = {  # of a file that exists and is executable
    errno.ENOENT: "its #! line names no program that exists, or ends with a Windows line break",
    errno.ENOEXEC: "its first two bytes are not #!; put the command that runs it, such as bash, before it",
}
# Read as a file, since importing its package would spend seconds on torch and transformers.
_TABLE = runpy.run_path(str(_STARTUP.parent / "hf" / "options.py"))


def add_parser(commands: Any) -> argparse.ArgumentParser:
    run = commands.add_parser(
        "run",
        help="run a program with every supported model patched",
        description="Run a program, unedited, with every supported model patched, in the processes that it starts too.",
        usage="%(prog)s [options] [-m] PROGRAM [ARGS ...]",
        allow_abbrev=False,
    )
    run.add_argument("-m", dest="module", action="store_true", help="PROGRAM is a module, as for python -m")
    run.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="PROGRAM [ARGS ...]",
        help="a Python script, or a command such as trl or torchrun; all that follows it is its own",
    )
    flags = run.add_argument_group("patch options", argument_default=argparse.SUPPRESS)
    add, actions = flags.add_argument, []
    for option in fields(_TABLE["Options"]):
        (kind, meaning), name = get_args(option.type), option.name
        flag, text = name.replace("_", "-"), f"{meaning} (default: {option.default})"
        if kind is bool:
            actions.append(add(f"--{flag}", action=argparse.BooleanOptionalAction, help=text))
            continue
        actions.append(add(f"--{flag}", type=_value_of(name), metavar="VALUE", help=text))
        if bool in get_args(kind):
            actions.append(add(f"--no-{flag}", dest=name, action="store_false", help=f"the same as --{flag} false"))
    run.set_defaults(refuse=run.error, flags=[flag for each in actions for flag in each.option_strings])
    return run


def _value_of(name: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value: Any = float(text)
        except ValueError:
            value = {"true": True, "false": False, "none": None}.get(text.lower(), text)
        try:
            _TABLE["parse"]({name: value})
        except (TypeError, ValueError) as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return value

    return parse


def run(args: argparse.Namespace, strangers: list[str]) -> NoReturn:
    if strangers:
        hint = "".join(f"; did you mean {flag}?" for flag in difflib.get_close_matches(strangers[0], args.flags, 1))
        args.refuse(f"unrecognized arguments: {' '.join(strangers)}{hint}")
    command = _command(args)
    options = {name: getattr(args, name) for name in _TABLE["NAMES"] if name in args}
    environment = dict(os.environ)
    notes.disown(environment)
    folder = os.path.join(tempfile.gettempdir(), f"liger-patch-{uuid.uuid4().hex}")
    environment[startup.VARIABLE] = json.dumps([options, folder])
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (str(_STARTUP), environment.get("PYTHONPATH"))))
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by this Python, and a shell script would inherit that
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        args.refuse(f"cannot run {command[0]!r}: {_CAUSES.get(error.errno or 0, error.strerror)}")
        raise


def _command(args: argparse.Namespace) -> list[str]:
    words = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not words:
        args.refuse("name a script, a command, or a module after -m")
    if words is args.program and words[0].lower() in _TRUTHS:  # `true` is also a command, which does nothing
        args.refuse(f"{words[0]!r} is no program. A switch takes no value: write --strict or --no-strict, for example")
    if args.module:
        return [*_python(args), "-m", *words]
    if _is_python(words[0]):
        return [*_python(args), *words]
    if not shutil.which(words[0]):
        if not os.path.exists(words[0]) and (os.sep in words[0] or words[0].endswith((*_SCRIPTS, ".sh"))):
            args.refuse(f"{words[0]!r} does not exist")
        first = "the command that runs it, such as bash," if os.path.isfile(words[0]) else "-m, if it is a module,"
        args.refuse(f"{words[0]!r} is neither a Python script nor a command on PATH; put {first} before it")
    return words


def _is_python(path: str) -> bool:
    """An executable file without `.py`, such as `./train.sh` or `.venv/bin/trl`, names its own interpreter."""
    if os.path.isdir(path):
        return os.path.isfile(os.path.join(path, "__main__.py"))
    suffix = Path(path).suffix
    return os.path.exists(path) and (suffix in _SCRIPTS or not (suffix or shutil.which(path)))


def _python(args: argparse.Namespace) -> list[str]:
    """This Python, with the flags that it was given. torchrun gives it `-u`."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        args.refuse("Python's -E, -I and -S would keep the patch from the program; start it without them")
    unbuffered = ["-u"] if getattr(sys.__stdout__, "write_through", False) else []
    return [sys.executable, *subprocess._args_from_interpreter_flags(), *unbuffered]  # type: ignore[attr-defined]
