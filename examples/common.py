"""What the examples share: their arguments' checks, and the reading of data files."""

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_GPU = torch.cuda.is_available()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, got {text}")
    return int(text)


def make_output_folder(output: Path, model: str) -> None:
    """Before training, so that a folder that cannot be made costs no run."""
    if output.resolve() == Path(model).resolve():
        raise ValueError("--output is the folder of --model; choose another, so that the original is kept")
    output.mkdir(parents=True, exist_ok=True)


def read_text(path: Path) -> str:
    raw = path.read_bytes()
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}, line {raw.count(10, 0, error.start) + 1}: not UTF-8; save it as that") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """The records of a JSONL file or of a JSON array, each after its place in the file, for messages."""
    text = read_text(path)
    if text.lstrip().startswith("["):
        yield from _array_items(path, text)
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield f"{path}, line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"{path}, line {number}: expected one JSON object a line ({error.msg})") from None


def _array_items(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    try:
        count = len(json.loads(text))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: expected one JSON array of objects ({error.msg})") from None
    # A second walk, since json keeps no positions.
    decoder, item = json.JSONDecoder(), re.compile(r"[^\s,]")
    line, start, end = 1, 0, text.index("[") + 1
    for number in range(1, count + 1):
        previous, start = start, next(item.finditer(text, end)).start()
        line += text.count("\n", previous, start)
        record, end = decoder.raw_decode(text, start)
        yield f"{path}, line {line} (item {number})", record
