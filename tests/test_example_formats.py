"""A file reads as its clean twin does, or the example says what is wrong with it. The same holds on Windows."""

import importlib.util
import io
import json
import sys
import types

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from examples import data, finetune, lora_chat, stream
from tests.hf.models import tiny
from tests.test_example_data import CHAT, PAIR, saved
from tests.test_example_lora_chat import CHATML, run, tokenizer_with

ROWS = 'id,text\n1,"Yes, it is"\n2,"Two\nlines"\n3,No\n'


def written(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("spell", [str.title, str.upper, " {} ".format])
def test_every_answer_is_trained_on_however_its_role_is_spelt(spell, tmp_path):
    respelt = [turn | {"role": spell(turn["role"])} for turn in CHAT]
    chats = data.read_samples(saved(tmp_path, {"messages": CHAT * 2}, {"messages": respelt + CHAT}))
    clean, other = lora_chat.encode(chats, tokenizer_with(), 1024)
    assert other == clean and chats[1].text == chats[0].text
    clean, other = data.read_pairs(saved(tmp_path, PAIR, PAIR | {"prompt": respelt[:1], "chosen": respelt[1:]}))
    assert other[0].chat == clean[0].chat


def test_a_role_that_the_template_leaves_out_is_named(tmp_path):
    chats = data.read_samples(saved(tmp_path, {"messages": [{"role": "developer", "content": "Be brief."}, *CHAT]}))
    deaf = tokenizer_with(CHATML.replace("in messages", "in messages if m.role != 'developer'"))
    for encode in (lora_chat.encode, finetune.cut_into_rows):
        assert encode(chats, tokenizer_with(), 60 if encode is lora_chat.encode else 2)
        with pytest.raises(ValueError, match='line 1: the chat template leaves out turns of "developer"'):
            encode(chats, deaf, 60)


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.csv", ROWS, "a .csv file is a table; save it as JSONL"),
        ("A.TSV", "text\nOne\n", "is a table"),
        ("a.parquet", b"PAR1\xff", "is a table"),
        ("a.jsonl.gz", b"\x1f\x8b", "unpack it"),
        ("a.docx", b"PK\x03\x04", "a formatted document"),
        *(("a.txt", "Hi".encode(name), "line 1: not UTF-8") for name in ("utf-16", "utf-16le", "utf-32")),
        ("a.txt", "Hi\rcafé au lait".encode("cp1252"), "line 2: not UTF-8"),
    ],
)
def test_no_example_reads_another_format(name, content, complaint, tmp_path):
    for read in (finetune.read_documents, lora_chat.read_chats, data.read_pairs):
        with pytest.raises(ValueError, match=complaint):
            read(written(tmp_path, name, content))


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.yaml", "- text: One\n", r"a \.yaml file; expected prose"),
        ("a.html", "<p>One</p>", r"a \.html file"),
        *(("a.csv.txt", ROWS.replace(",", each), "a table with") for each in ",;\t|"),
        ("export", "My export\n\n" + ROWS, "a table with ','"),
        ("a.txt", "\n<!DOCTYPE html><p>Not found</p>", "HTML or XML"),
        ("a.txt", r"{\rtf1\ansi One}", "rich text"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\nsize 9\n", "Git LFS pointer"),
        ("a.txt", "{'text': 'One'}\n", "Python's print of records"),
        ("a.txt", '["One", "Two"]', "the record is a string"),
    ],
)
def test_what_is_not_prose_is_trained_on_only_when_asked(name, content, complaint, tmp_path):
    path = written(tmp_path, name, content)
    with pytest.raises(ValueError, match=complaint):
        finetune.read_documents(path)
    assert [each.text for each in finetune.read_documents(path, as_text=True)] == [content]


def test_the_flag_takes_a_table_as_it_is(tmp_path, monkeypatch):
    written(tmp_path, "a.csv", ROWS)
    for flag, complaint in (("", "is a table"), ("--as-text", "absent does not exist")):
        with pytest.raises(SystemExit, match=complaint):
            run(finetune, f"--data a.csv --model ./absent {flag}", tmp_path, monkeypatch)


@pytest.mark.parametrize(
    "text",
    [
        "Yes, it is.\nNo, it is not.\nWell; so be it.\n",
        "\tOne paragraph.\n\tAnother.\n\tA third.\n",
        "Roses are red,\nviolets are blue,\nsugar is sweet,\n",
        '[1] A note.\n"An open quote, and 1,000 more\n' + "words " * 30_000,
        "# Sizes\n\n| a | b |\n|---|---|\n| 1 | 2 |\n",
    ],
    ids=["commas", "indents", "verse", "quote", "markdown"],
)
def test_prose_reads_the_same_however_it_is_saved(text, tmp_path):
    for content in (text, "\ufeff" + text.replace("\n", "\r\n"), text.replace("\n", "\n\ufeff")):
        assert [each.text for each in finetune.read_documents(written(tmp_path, "a.TXT", content))] == [text]


@pytest.mark.parametrize("name", ["a.jsonl.txt", "a"])
@pytest.mark.parametrize("content", ['\n{"text": "One"}\n', json.dumps([{"text": "One"}], indent=2)])
def test_records_under_a_name_for_prose_are_records(name, content, tmp_path):
    assert [each.text for each in finetune.read_documents(written(tmp_path, name, content))] == ["One"]


def test_peak_memory_needs_no_module_that_windows_lacks(monkeypatch):
    assert 2**26 < finetune.process_peak() < 2**36
    monkeypatch.setitem(sys.modules, "resource", None)
    spec = importlib.util.spec_from_file_location("on_windows", finetune.__file__)
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    monkeypatch.setattr(script, "sys", types.SimpleNamespace(platform="win32"))
    monkeypatch.setattr(script.psutil.Process, "memory_info", lambda _: types.SimpleNamespace(peak_wset=7))
    assert script.process_peak() == 7


def test_the_stream_can_be_piped_under_a_windows_code_page(tmp_path, monkeypatch, backend):
    backend("torch")
    words = tokenizers.models.WordLevel({f"語{i}": i for i in range(64)}, "語7")
    PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(tmp_path)
    tiny(num_hidden_layers=1).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    run(stream, "x --model . --tokens 1", tmp_path, monkeypatch)
    assert "語" in pipe.buffer.getvalue().decode()
