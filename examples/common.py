"""What the examples share: their flags, and how a run starts and ends."""

import argparse
import contextlib
import math
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_GPU = torch.cuda.is_available()


def positive(text: str) -> int:
    with contextlib.suppress(ValueError):
        if int(text) >= 1:
            return int(text)
    raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text}")


def not_negative(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a finite number of 0 or more, got {text}")


def above_zero(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a finite number above 0, got {text}")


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


def read_config(model: str) -> Any:
    _require_file(model, "config.json", "config.json")
    return AutoConfig.from_pretrained(model)


def read_tokenizer(model: str) -> Any:
    _require_file(model, "tokenizer", "tokenizer*", "vocab*", "*.model")
    return AutoTokenizer.from_pretrained(model)


def as_dataset(rows: list[dict[str, Any]]) -> Any:
    """For TRL. It is given a name, since datasets 5.2 cannot derive one from a table of pyarrow 27."""
    import datasets

    return datasets.Dataset(datasets.table.InMemoryTable.from_pylist(rows), fingerprint=uuid.uuid4().hex)


def _require_file(model: str, what: str, *patterns: str) -> None:
    """transformers would take a wrong path for a name on the Hub, and missing files for a missing library."""
    path = Path(model)
    if not path.exists() and (path.is_absolute() or model.startswith(".")):
        raise ValueError(f"--model {model} does not exist; expected a folder, or a name on the Hub")
    if path.is_dir() and not any(any(path.glob(pattern)) for pattern in patterns):
        raise ValueError(f"--model {model} is a folder with no {what}")


@contextlib.contextmanager
def without_traceback(script: str) -> Iterator[None]:
    """A mistake in the flags or the files ends the run with its message alone."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise SystemExit(f"{script}: {error}") from None
    except SafetensorError as error:
        raise SystemExit(f"{script}: a file of weights is damaged, or cannot be written: {error}") from None


@contextlib.contextmanager
def training_run(script: str, args: argparse.Namespace) -> Iterator[None]:
    """`without_traceback`, with the output folder made first, so that one that cannot be made costs no run."""
    with without_traceback(script):
        if args.output.resolve() == Path(args.model).resolve():
            raise ValueError("--output is the folder of --model; choose another, so that the original is kept")
        args.output.mkdir(parents=True, exist_ok=True)
        yield
