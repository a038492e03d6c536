import concurrent.futures
import os
import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from examples import distributed, finetune, lora_chat, preference, stream
from tests.hf.models import config_for, tiny
from tests.support import ON_GPU, tensor
from tests.test_example_data import CHAT, saved
from tests.test_example_lora_chat import CHATML, run, tokenizer_with

TRAINERS = [finetune, lora_chat, preference, distributed]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, "Plain<end>2+2=4<end>user: Hi\nassistant: Hello<end>"),
        (CHATML, "Plain<end><s>user\n2+2=<end>\n<s>assistant\n4<end>\n<s>user\nHi<end>\n<s>assistant\nHello<end>\n"),
    ],
)
def test_chats_go_through_the_template_if_there_is_one(template, expected, tmp_path):
    tokenizer = tokenizer_with(template)
    tokenizer.eos_token = "<end>"
    path = saved(tmp_path, {"text": "Plain"}, {"prompt": "2+2=", "completion": "4"}, {"messages": CHAT})
    rows = finetune.cut_into_rows(finetune.read_documents(path), tokenizer, 2)
    text = tokenizer.decode([token for row in rows for token in row["labels"]])
    assert text in (expected, tokenizer.decode(tokenizer(expected).input_ids[:-1]))  # an odd token fills no row


def test_a_chat_that_the_template_refuses_is_named(tmp_path):
    documents = finetune.read_documents(saved(tmp_path, {"text": "Plain"}, {"messages": CHAT}))
    with pytest.raises(ValueError, match=r"a\.jsonl, line 2: No chats"):
        finetune.cut_into_rows(documents, tokenizer_with("{{ raise_exception('No chats') }}"), 2)


@pytest.mark.parametrize("script", TRAINERS)
@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--data a.jsonl", r"a\.jsonl, line 1\b.* expected"),
        ("--data absent.jsonl", r"No such file.*absent\.jsonl"),
        ("--output model", "--output is the folder of --model"),
    ],
)
def test_a_mistake_ends_the_run_before_the_model_is_looked_for(script, options, complaint, tmp_path, monkeypatch):
    monkeypatch.setattr(distributed, "Accelerator", lambda cpu: None)  # its state would outlive the test
    monkeypatch.setenv("ACCELERATE_USE_CPU", "false")  # so that what the script sets is taken back
    saved(tmp_path, {"title": "x"})
    with pytest.raises(SystemExit, match=complaint):
        run(script, f"--model ./model {options}", tmp_path, monkeypatch)


@pytest.mark.parametrize("script", [finetune, lora_chat, preference, stream])
@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        ("./absent", "does not exist"),
        ("weights", "a folder with no tokenizer"),
        ("cut", "a file of weights is damaged"),
    ],
)
def test_a_model_that_cannot_be_read_is_explained(script, model, complaint, tmp_path, monkeypatch):
    for folder in ("weights", "cut"):
        tiny(num_hidden_layers=1).save_pretrained(tmp_path / folder)
    tokenizer_with().save_pretrained(tmp_path / "cut")
    os.truncate(tmp_path / "cut/model.safetensors", 999)
    saved(tmp_path, *[{"prompt": "Hi", "chosen": "Yes", "rejected": "No", "completion": "Yes"}] * 20)
    with pytest.raises(SystemExit, match=complaint):
        run(script, f"--model {model}" + " --data a.jsonl --length 64" * (script is not stream), tmp_path, monkeypatch)


@pytest.mark.parametrize("script", TRAINERS)
@pytest.mark.parametrize("options", ["--steps abc", *(f"--learning-rate {x}" for x in ("-1", "inf", "nan", "abc"))])
def test_a_bad_number_is_refused_at_once(script, options, tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run(script, options, tmp_path, monkeypatch)
    assert f"{options.split()[0]}: expected a" in capsys.readouterr().err


def test_a_learning_rate_of_zero_is_not_taken_for_none():
    parser = finetune.text_parser(None, "out", 1, 1)
    rates = [finetune.learning_rate(parser.parse_args(flags)) for flags in ([], ["--learning-rate", "0"])]
    assert rates == [5e-5, 0]


def test_it_trains_as_stock_does_and_saves_what_stock_loads(tmp_path, monkeypatch, capsys, backend, pytestconfig):
    backend("triton" if ON_GPU else "torch")
    config_for("qwen3", vocab_size=400, num_hidden_layers=1).save_pretrained(tmp_path / "config")
    (tmp_path / "text.txt").write_text("The kernel reads each byte once, and the gradient is the same. " * 60)
    options = "--model config --data text.txt --output out --learning-rate 0.01"
    options += " --from-scratch --compare --steps 6 --batch-size 2 --length 16"
    # A process spends far longer on its imports than on this training, so the stock arm alone gets one. It starts as
    # under `python examples/finetune.py`, from a path without the checkout.
    root = pytestconfig.rootpath
    pools = iter([lambda *_: concurrent.futures.ThreadPoolExecutor(1), concurrent.futures.ProcessPoolExecutor])
    monkeypatch.setattr(concurrent.futures, "ProcessPoolExecutor", lambda *args: next(pools)(*args))
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if Path(entry).resolve() != root])
    monkeypatch.setattr(sys, "argv", ["finetune.py", *options.split()])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(root / "examples/finetune.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert f"{'triton' if ON_GPU else 'torch'} attention" in printed
    rows = [line.split()[-2:] for line in printed.splitlines() if line.startswith("held-out loss")]
    (before, _), (ours, stock) = ([float(x) for x in row] for row in rows)
    assert ours < before - 0.5 and ours == pytest.approx(stock, abs=0.02)
    model, tokenizer = (auto.from_pretrained("out") for auto in (AutoModelForCausalLM, AutoTokenizer))
    tokens = torch.tensor([tokenizer(" The kernel reads each byte once, and the gradient is the same.").input_ids])
    assert model(tokens, labels=tokens).loss < before - 0.5


def test_the_stream_prints_stocks_answer(tmp_path, monkeypatch, capsys, launched):
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(64)}, "w0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    model = tiny(num_hidden_layers=1)
    tokenizer.save_pretrained(tmp_path), model.save_pretrained(tmp_path)
    run(stream, "w7 --model . --tokens 3", tmp_path, monkeypatch)
    expected = model.generate(tensor([[7]]), max_new_tokens=3)[0, 1:]
    assert capsys.readouterr().out == tokenizer.decode(expected) + "\n" and "decode_partials" in launched
    monkeypatch.setattr(sys, "argv", ["stream.py", "", "--model", "."])
    with pytest.raises(SystemExit, match="has no tokens"):
        stream.main()
