"""The examples' one reader of data files. Every complaint is a ValueError that starts with the file and the line."""

import contextlib
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

Chat = list[dict[str, Any]]

ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")

_RECORDS, _PROSE = (".jsonl", ".ndjson", ".json"), (".txt", ".text", ".md", ".markdown", ".rst", "")
_AS_JSONL = "save it as JSONL, with an object for each row"
_OTHER_FORMATS = {
    suffix: complaint
    for suffixes, complaint in {
        ".csv .tsv .xls .xlsx .ods .parquet .arrow .feather": f"a table; {_AS_JSONL}",
        ".gz .bz2 .xz .zst .zip .tar .tgz .7z": "compressed or an archive; unpack it",
        ".pdf .doc .docx .odt .epub": "a formatted document; save its text as UTF-8",
    }.items()
    for suffix in suffixes.split()
}
# How files that are not prose begin, whatever they are called.
_OPENINGS = {
    r"(?i)<(\?xml|!doctype|html)\b": "HTML or XML",
    r"\{\\rtf": "rich text",
    r"%PDF-": "a PDF",
    r"version https://git-lfs": "a Git LFS pointer, whose file was not fetched",
    r"(\[\s*)?\{\s*'": "Python's print of records, which is not JSON",
}
_JSON = re.compile(r'(\[\s*)*\{\s*"|\[\s*"')
_NOT_BLANK = re.compile(r"[^\s\ufeff]")  # files that were joined have a mark where each began
_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false", type(None): "null"}


@dataclass(frozen=True)
class Sample:
    place: str  # for messages
    text: str  # what to train on without a chat template
    chat: Chat = field(default_factory=list)  # empty for plain text
    prompt_turns: int = 0  # the chat's first turns, which are context even where they are the assistant's


def read_text_or_samples(path: Path) -> list[Sample]:
    """Records, or prose as one sample. Anything else would be trained on with its separators and tags."""
    text, suffix = read_text(path).replace("\ufeff", ""), path.suffix.lower()
    if suffix in _RECORDS or (suffix in _PROSE and _JSON.match(text.lstrip())):
        return read_samples(path, prefer_text=True)
    remedy = "pass --as-text to train on it as it is"
    if suffix not in _PROSE:
        raise ValueError(f"{path}: a {suffix} file; expected prose (.txt, .md, .rst) or JSON records, or {remedy}")
    for opening, kind in _OPENINGS.items():
        if re.match(opening, text.lstrip()):
            raise ValueError(f"{path}, line 1: this is {kind}; expected prose or JSON records, or {remedy}")
    if separator := _separator(text):
        raise ValueError(f"{path}: this is a table with {separator!r} between its columns; {_AS_JSONL}, or {remedy}")
    return [Sample(str(path), text)]


def _separator(text: str) -> str | None:
    """What cuts most lines into the same number of cells. In prose a space follows a comma, and a tab only indents."""
    for separator in "\t,;|":
        lines = io.StringIO(text[: csv.field_size_limit() // 2])
        rows = [row for row in csv.reader(lines, delimiter=separator) if "".join(row).strip()]
        cut = (row for row in rows if row[0] and row[1:] and not row[1].startswith(" ") and "".join(row[1:]))
        if max(Counter(map(len, cut)).values(), default=0) >= max(2, 0.6 * len(rows)):
            return separator
    return None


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
            require_every_role(sample.chat, tokenizer)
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


def require_every_role(chat: Chat, tokenizer: Any) -> None:
    """Many chat templates pass over a role that they do not know, and say nothing."""

    def with_content(role: str, content: str) -> str:
        turns = [turn | {"content": content} if turn["role"] == role else turn for turn in chat]
        return tokenizer.apply_chat_template(turns, tokenize=False)

    for role in sorted({turn["role"] for turn in chat} - {"user", "assistant"}):
        if with_content(role, "1") == with_content(role, "2"):
            raise ValueError(f'the chat template leaves out turns of "{role}"; give them a role that this model knows')


def read_text(path: Path, any_name: bool = False) -> str:
    if not any_name and (complaint := _OTHER_FORMATS.get(path.suffix.lower())):
        raise ValueError(f"{path}: a {path.suffix} file is {complaint}")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.end].splitlines())
        raise ValueError(f"{path}, line {line}: not UTF-8 ({error.reason}); save the file as UTF-8") from None
    if (nul := text.find("\0")) >= 0:
        line = text.count("\n", 0, nul) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8 text (it has a zero byte); save the file as UTF-8")
    if not _NOT_BLANK.search(text):
        raise ValueError(f"{path}, line 1: the file is empty")
    return text


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of one JSON array, or objects one after another as in JSONL, each with its place in the file."""
    text, decoder = read_text(path), json.JSONDecoder(object_pairs_hook=_without_repeats)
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
            start = getattr(error, "pos", position)
            found = text[start : start + 20].partition("\n")[0]
            raise ValueError(
                f"{place}: not JSON ({reason}) at {found!r}; expected JSONL or one array of objects"
            ) from None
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
        turn["role"] = _string(where, turn, "role").strip().lower()
        if turn["role"] not in ROLES:
            raise ValueError(f'{where}: the role is "{turn["role"]}"; expected one of {", ".join(ROLES)}')
        _string(where, turn, "content")
    return turns


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python would keep the last, so two messages in one pair of braces would lose the first."""
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError(f'"{Counter(key for key, _ in pairs).most_common(1)[0][0]}" is repeated in one object')
    return record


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
