import argparse
import json
import os
import subprocess
import sys

import pytest
import tokenizers
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from examples import finetune, stream
from tests.hf.models import config_for, tiny
from tests.support import tensor

TEXTS = ["First line\nsecond, with é and \u2028.", "Another"]
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n\n" for text in TEXTS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_are_read_as_people_save_them(encoding, newline, tmp_path):
    for name, content, expected in (("a.jsonl", LINES, TEXTS), ("a.txt", TEXTS[0], TEXTS[:1])):
        (tmp_path / name).write_text(content, encoding, newline=newline)
        assert finetune.read_documents(tmp_path / name) == expected


@pytest.mark.parametrize("line", [b"{broken", b'{"prompt": "x"}', b"[1]", b'{"text": "\xe9"}'])
def test_a_bad_record_is_named_by_its_line(line, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "fine"}\n' + line)
    with pytest.raises(ValueError, match=r"a\.jsonl, line 2"):
        finetune.read_documents(tmp_path / "a.jsonl")


def test_the_checkpoint_does_not_overwrite_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(finetune, "parse_arguments", lambda: argparse.Namespace(model=str(tmp_path), output=tmp_path))
    with pytest.raises(SystemExit, match="--output is the folder of --model"):
        finetune.main()


def test_it_trains_as_stock_does_and_saves_what_stock_loads(tmp_path, pytestconfig):
    config_for("qwen3", vocab_size=400).save_pretrained(tmp_path / "config")
    (tmp_path / "text.txt").write_text("The kernel reads each byte once, and the gradient is the same. " * 60)
    options = f"--model {tmp_path}/config --data {tmp_path}/text.txt --output {tmp_path}/out --learning-rate 0.01"
    options += " --from-scratch --compare --steps 6 --batch-size 2 --length 16"
    root, environment = pytestconfig.rootpath, os.environ | {"HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "examples/finetune.py", *options.split()]
    run = subprocess.run(command, capture_output=True, text=True, cwd=root, env=environment)
    assert run.returncode == 0, run.stderr
    assert "triton attention" in run.stdout
    rows = [line.split()[-2:] for line in run.stdout.splitlines() if line.startswith("held-out loss")]
    (before, _), (ours, stock) = ([float(x) for x in row] for row in rows)
    assert ours < before - 0.5 and ours == pytest.approx(stock, abs=0.02)
    model, tokenizer = (auto.from_pretrained(tmp_path / "out") for auto in (AutoModelForCausalLM, AutoTokenizer))
    tokens = torch.tensor([tokenizer(" The kernel reads each byte once, and the gradient is the same.").input_ids])
    assert model(tokens, labels=tokens).loss < before - 0.5


def test_the_stream_prints_stocks_answer(tmp_path, monkeypatch, capsys, launched):
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(64)}, "w0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(tmp_path), tiny().save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["stream.py", "w7", "--model", str(tmp_path), "--tokens", "3"])
    stream.main()
    expected = tiny().generate(tensor([[7]]), max_new_tokens=3)[0, 1:]
    assert capsys.readouterr().out == tokenizer.decode(expected) + "\n" and "decode_partials" in launched
