"""The examples' one reader of data files. Every complaint is a ValueError that starts with the file and the line."""

import codecs
import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

Chat = list[dict[str, Any]]

# UTF-32's first mark begins with UTF-16's, so it is tried before it. Without a mark a file is UTF-8.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32LE", codecs.BOM_UTF32_BE: "UTF-32BE", codecs.BOM_UTF16_LE: "UTF-16LE",
    codecs.BOM_UTF16_BE: "UTF-16BE", codecs.BOM_UTF8: "UTF-8", b"": "UTF-8",
}  # fmt: skip
_NOT_BLANK = re.compile(r"[^\s\ufeff]")  # files that were joined have a mark where each began
_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false", type(None): "null"}


@dataclass(frozen=True)
class Sample:
    place: str  # for messages
    text: str  # what to train on without a chat template
    chat: Chat = field(default_factory=list)  # empty for plain text
    prompt_turns: int = 0  # the chat's first turns, which are context even where they are the assistant's


def read_samples(path: Path, prefer_text: bool = False) -> list[Sample]:
    """A record that has both a chat and a `text` counts as a chat, unless `prefer_text`."""
    samples = []
    for place, record in read_records(path):
        given = {key for key, value in record.items() if value is not None}  # a table's empty cells are saved as null
        if "text" in given and prefer_text:
            samples.append(Sample(place, _string(place, record, "text")))
        elif "messages" in given:
            samples.append(from_chat(place, _messages(place, record, "messages")))
        elif {"prompt", "completion"} <= given or ({"prompt", "completion"} & given and "text" not in given):
            samples.append(from_exchange(place, record, "completion"))
        elif "text" in record:
            samples.append(Sample(place, _string(place, record, "text")))
        else:
            raise ValueError(
                f'{place}: the fields are {sorted(given)}; expected "text", "messages", or "prompt" and "completion"'
            )
    return samples


def read_pairs(path: Path) -> list[tuple[Sample, Sample]]:
    return [from_pair(place, record) for place, record in read_records(path)]


def from_chat(place: str, chat: Chat, prompt_turns: int = 0) -> Sample:
    roles = [turn["role"] for turn in chat]
    if "assistant" not in roles or roles[0] == "assistant":
        raise ValueError(f'{place}: the roles are {roles}; expected a prompt and then an "assistant" turn')
    return Sample(place, "\n".join(f"{turn['role']}: {turn['content']}" for turn in chat), chat, prompt_turns)


def from_exchange(place: str, record: dict[str, Any], key: str) -> Sample:
    """The record's prompt, and its answer under `key`."""
    prompt, answer = _messages(place, record, "prompt", "user"), _messages(place, record, key, "assistant")
    if (role := answer[0]["role"]) != "assistant":
        raise ValueError(f'{place}: "{key}" starts with a turn of "{role}"; expected "assistant"')
    if isinstance(record["prompt"], str) and isinstance(record[key], str):
        return Sample(place, record["prompt"] + record[key], prompt + answer, 1)
    return from_chat(place, prompt + answer, len(prompt))


def from_pair(place: str, record: dict[str, Any]) -> tuple[Sample, Sample]:
    chosen, rejected = (from_exchange(f"{place}, {key}", record, key) for key in ("chosen", "rejected"))
    for sample in (chosen, rejected):
        if (count := len(sample.chat) - sample.prompt_turns) > 1:
            raise ValueError(f"{sample.place}: the answer has {count} messages; expected one")
    if chosen.chat == rejected.chat:
        raise ValueError(f'{place}: "chosen" and "rejected" are the same; expected a preference')
    return chosen, rejected


def require_two(path: Path, records: Sequence[Any]) -> None:
    if len(records) < 2:
        raise ValueError(f"{path}: found {len(records)} to train on; expected at least 2 records, as one is held out")


def tokenize(sample: Sample, tokenizer: Any) -> list[int]:
    if sample.chat and tokenizer.chat_template:  # which writes the special tokens itself
        with blaming(sample.place):
            text = tokenizer.apply_chat_template(sample.chat, tokenize=False)
        return tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return tokenizer(sample.text, verbose=False).input_ids + end


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    """Names the record that a chat template refuses, or fails on."""
    try:
        yield
    except (ValueError, TypeError, jinja2.TemplateError) as error:
        raise ValueError(f"{place}: {error}") from None


def read_text(path: Path) -> str:
    raw = path.read_bytes()
    mark = next(filter(raw.startswith, _MARKS))
    raw, encoding = raw[len(mark) :], _MARKS[mark]
    try:
        text = _with_newlines(raw.decode(encoding))
    except UnicodeDecodeError as error:
        line = _with_newlines(raw[: error.start].decode(encoding)).count("\n") + 1
        raise ValueError(f"{path}, line {line}: not {encoding} ({error.reason}); save the file as UTF-8") from None
    if not _NOT_BLANK.search(text):
        raise ValueError(f"{path}, line 1: the file is empty")
    return text


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of one JSON array, or objects one after another as in JSONL, each with its place in the file."""
    text, decoder = read_text(path), json.JSONDecoder()
    position, line, count = 0, 1, 0

    def next_character(start: int) -> str:
        """Moves to the first one that is not blank. The end of the file is "", on its last line with any."""
        nonlocal position, line
        found = _NOT_BLANK.search(text, start)
        previous, position = position, found.start() if found else start
        line += text.count("\n", previous, position)
        return found[0] if found else ""

    in_array = next_character(0) == "["
    if in_array and next_character(position + 1) == "]":
        raise ValueError(f"{path}, line {line}: the array is empty")
    while True:
        count += 1
        place = f"{path}, line {line}" + (f" (item {count})" if in_array else "")
        try:
            record, end = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            reason = re.sub(r" \(char \d+\)$", "", str(error))
            raise ValueError(f"{place}: not JSON ({reason}); expected JSONL or one array of objects") from None
        if not isinstance(record, dict):
            raise ValueError(f"{place}: the record is {_kind(record)}; expected an object")
        yield place, record
        following = next_character(end)
        if not in_array:
            if not following:
                return
        elif following == ",":
            next_character(position + 1)
        elif following != "]":
            raise ValueError(f'{path}, line {line}: expected "," or "]" after item {count}')
        elif next_character(position + 1):
            raise ValueError(f"{path}, line {line}: more follows the array; expected JSONL or one array of objects")
        else:
            return


def _messages(place: str, record: dict[str, Any], key: str, role: str | None = None) -> Chat:
    """With a `role`, a string stands for one message of it."""
    turns = record.get(key)
    if role and isinstance(turns, str):
        return [{"role": role, "content": _string(place, record, key)}]
    if not (isinstance(turns, list) and turns):
        wanted = "a string or a list of messages" if role else "a list of messages"
        raise ValueError(f'{place}: "{key}" is {_found(record, key)}; expected {wanted}')
    for number, turn in enumerate(turns, 1):
        where = f'{place}: message {number} of "{key}"'
        if not isinstance(turn, dict):
            raise ValueError(f'{where} is {_kind(turn)}; expected an object with "role" and "content"')
        for name in ("role", "content"):
            _string(where, turn, name)
    return turns


def _string(place: str, record: dict[str, Any], key: str) -> str:
    if not isinstance(value := record.get(key), str):
        raise ValueError(f'{place}: "{key}" is {_found(record, key)}; expected a string')
    if half := re.search(r"[\ud800-\udfff]", value):  # JSON allows it, and tokenizers do not
        raise ValueError(f'{place}: "{key}" has {half[0]!a}, which is half of a character; remove it')
    return value


def _found(record: dict[str, Any], key: str) -> str:
    return _kind(record[key]) if key in record else "missing"


def _kind(value: Any) -> str:
    return "an empty list" if value == [] else _KINDS.get(type(value), "a number")


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
