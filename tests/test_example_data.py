import json
import re

import pytest

from examples import data

TEXTS = ["First line\nsecond, with é, \u2028, \x85 and \u0a0a.", "", "], [{"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
PAIR = {"prompt": "Hi", "chosen": "Hello", "rejected": "No"}
LINES = [json.dumps({"text": text}, ensure_ascii=False) for text in TEXTS]
# A file's content, and the lines on which its records start.
LAYOUTS = {
    "jsonl": ("\n{}\n \n{}\n{}".format(*LINES), [2, 4, 5]),
    "joined files": ("{}\n\ufeff{}\n\ufeff{}\n\n".format(*LINES), [1, 2, 3]),
    "array": (f" [{','.join(LINES)}]\n", [1, 1, 1]),
    "pretty array": (json.dumps([{"text": text} for text in TEXTS], ensure_ascii=False, indent=2), [2, 5, 8]),
    "pretty objects": ("\n".join(json.dumps({"text": text}, indent=2) for text in TEXTS), [1, 4, 7]),
}
each_mark = pytest.mark.parametrize("mark", ["", "\ufeff"])


def saved(folder, *records):
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder / "a.jsonl"


def complaint_about(path, read=data.read_samples):
    """What follows the file's name."""
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}, ") as caught:
        read(path)
    return str(caught.value).removeprefix(f"{path}, ")


@each_mark
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_are_read_as_people_save_them(mark, newline, tmp_path):
    path = tmp_path / "a.json"
    for content, lines in LAYOUTS.values():
        path.write_text(mark + content, "utf-8", newline=newline)
        samples = data.read_samples(path)
        assert data.read_text(path) == content and [sample.text for sample in samples] == TEXTS
        assert [int(re.search(r", line (\d+)", sample.place)[1]) for sample in samples] == lines


@each_mark
def test_bad_bytes_are_named_by_their_line(mark, tmp_path):
    (tmp_path / "a.json").write_bytes(f"{mark}{LINES[0]}\r\n\r\n".encode() + b"\xdc\xdc\xdc\xdc")
    assert complaint_about(tmp_path / "a.json").startswith("line 3: not UTF-8")


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        {"messages": CHAT, "prompt": "Hi", "text": "Another"},
        {"prompt": "Hi", "completion": "Hello", "messages": None, "text": None},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"prompt": "Hi", "completion": CHAT[1:]},
        {"prompt": CHAT[:1], "completion": "Hello"},
    ],
)
def test_the_forms_of_a_chat(record, tmp_path):
    assert [sample.chat for sample in data.read_samples(saved(tmp_path, record))] == [CHAT]


def test_text_is_taken_where_it_is_preferred_or_the_rest_is_incomplete(tmp_path):
    both, half = {"text": "Plain", "messages": CHAT}, {"text": "Plain", "prompt": "Hi"}
    samples = data.read_samples(saved(tmp_path, both), prefer_text=True) + data.read_samples(saved(tmp_path, half))
    assert [(sample.text, sample.chat) for sample in samples] == [("Plain", [])] * 2


@pytest.mark.parametrize(
    ("record", "complaint"),
    [
        ("{broken", "not JSON"),
        ('{"text": "cut', "not JSON"),
        ('{"text": "unclosed"', "not JSON"),
        pytest.param('{"text": ' + "[" * 99_999, "not JSON", id="deep"),
        ("1", "the record is a number"),
        (CHAT, "the record is a list"),
        ({"title": "x"}, "the fields are ['title']"),
        ({"text": None}, '"text" is null'),
        ({"text": ["x"]}, '"text" is a list'),
        ({"text": "\ud83d"}, "half of a character"),
        ({"prompt": "x"}, '"completion" is missing'),
        ({"completion": "x"}, '"prompt" is missing'),
        ({"prompt": "x", "completion": 4}, '"completion" is a number'),
        ({"prompt": "x", "completion": CHAT}, '"completion" starts with a turn of "user"'),
        ({"messages": "x"}, '"messages" is a string'),
        ({"messages": []}, '"messages" is an empty list'),
        ({"messages": ["x"]}, 'message 1 of "messages" is a string'),
        ({"messages": [CHAT[0], {"role": "assistant", "content": None}]}, 'message 2 of "messages": "content" is null'),
        ({"messages": [{"from": "human"}]}, '"role" is missing'),
        ({"messages": [*CHAT, CHAT[0], {"role": "asistant", "content": "x"}]}, 'the role is "asistant"; expected'),
        ({"messages": [{"role": "human", "content": "x"}, CHAT[1]]}, 'message 1 of "messages": the role is "human"'),
        ('{"messages": [{"role": "user", "content": "x", "role": "assistant"}]}', '"role" is repeated'),
        ({"messages": CHAT[:1]}, "the roles are ['user']"),
        ({"messages": CHAT[1:]}, "the roles are ['assistant']"),
    ],
)
def test_a_bad_record_is_named_by_its_line(record, complaint, tmp_path):
    record = record if isinstance(record, str) else json.dumps(record)
    for frame, place in (("{0}\n\n{1}\n{0}", "line 3: "), ("[\n{0},\n{1},\n{0}\n]", "line 3 (item 2): ")):
        (tmp_path / "a.json").write_text(frame.format(LINES[0], record), "utf-8")
        said = complaint_about(tmp_path / "a.json")
        assert said.startswith(place) and complaint in said


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "line 1: the file is empty"),
        ("\ufeff\n \n", "line 1: the file is empty"),
        ("\n[ ]", "line 2: the array is empty"),
        ("```json\nR\n```", "line 1: not JSON (Expecting value: line 1 column 1) at '```json'"),
        ("[", "line 1 (item 1): not JSON"),
        ("[R,\n]", "line 2 (item 2): not JSON"),
        ("[R\nR]", 'line 2: expected "," or "]" after item 1'),
        ("[R,\nR\n\n", 'line 2: expected "," or "]" after item 2'),
        ("[R]\n[R]", "line 2: more follows the array"),
        ('[{\n"text":\nx}]', "line 1 (item 1): not JSON (Expecting value: line 3 column 1)"),
    ],
)
def test_a_bad_file_is_named_by_its_line(content, complaint, tmp_path):
    (tmp_path / "a.json").write_text(content.replace("R", LINES[1]), "utf-8")
    assert complaint_about(tmp_path / "a.json").startswith(complaint)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"prompt": 1}, '"prompt" is a number'),
        ({"rejected": ["No"]}, 'message 1 of "rejected" is a string'),
        ({"rejected": CHAT[1:] * 2}, "the answer has 2 messages"),
        ({"rejected": CHAT[1:]}, "are the same"),
    ],
)
def test_a_bad_pair_is_named_by_its_line(change, complaint, tmp_path):
    said = complaint_about(saved(tmp_path, PAIR, PAIR | change), data.read_pairs)
    assert said.startswith("line 2") and complaint in said
