"""What the examples share: their flags, and how a run starts and ends."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_GPU = torch.cuda.is_available()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, got {text}")
    return int(text)


def model_parser(description: str | None) -> argparse.ArgumentParser:
    class Help(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
        pass

    parser = argparse.ArgumentParser(description=description, formatter_class=Help)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the Hugging Face Hub, or a folder")
    return parser


def training_parser(
    description: str | None, *, data: str, output: str, steps: int, batch_size: int, length: int
) -> argparse.ArgumentParser:
    """`data` is that flag's help, and the rest are defaults."""
    parser = model_parser(description)
    parser.add_argument("--data", type=Path, help=data)
    parser.add_argument("--output", type=Path, default=Path("output", output), help="where the result goes")
    parser.add_argument("--steps", type=positive, default=steps, help="optimizer steps")
    parser.add_argument("--batch-size", type=positive, default=batch_size, help="rows or pairs a step, on each device")
    parser.add_argument("--length", type=positive, default=length, help="the most tokens in a row")
    return parser


@contextlib.contextmanager
def without_traceback(script: str) -> Iterator[None]:
    """A mistake in the flags or the files ends the run with its message alone."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise SystemExit(f"{script}: {error}") from None


@contextlib.contextmanager
def training_run(script: str, args: argparse.Namespace) -> Iterator[None]:
    """`without_traceback`, with the output folder made first, so that one that cannot be made costs no run."""
    with without_traceback(script):
        if args.output.resolve() == Path(args.model).resolve():
            raise ValueError("--output is the folder of --model; choose another, so that the original is kept")
        args.output.mkdir(parents=True, exist_ok=True)
        yield
