"""The example with images, on Gemma 3, whose processor needs no torchvision."""

import importlib
import sys

import peft
import pytest
import transformers
from tokenizers import ByteLevelBPETokenizer

from convergence import models
from tests.hf.test_families import SIZES, tiny
from tests.stacks.conftest import fresh_accelerate  # noqa: F401
from tests.test_example_data import saved

pytest.importorskip("PIL")
images = importlib.import_module("examples.images")
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}:{% for part in turn.content %}"
    "{{ '<boi>' if part.type == 'image' else part.text }}{% endfor %}<end>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


@pytest.fixture
def processor():
    learnt = ByteLevelBPETokenizer()
    learnt.train_from_iterator(["a"], show_progress=False, special_tokens=["<pad>", "<end>", "<boi>", "<img>", "<eoi>"])
    marks = {"boi_token": "<boi>", "image_token": "<img>", "eoi_token": "<eoi>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=learnt._tokenizer, pad_token="<pad>", extra_special_tokens=marks
    )
    pictures = transformers.Gemma3ImageProcessorPil(size={"height": 8, "width": 8})
    return transformers.Gemma3Processor(pictures, tokenizer, TEMPLATE, image_seq_length=models.IMAGE_TOKENS)


@pytest.fixture
def run(processor, tmp_path, monkeypatch, capsys):
    tiny("gemma3", sizes=SIZES._replace(vocabulary=len(processor.tokenizer))).save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    images.shapes(1)[0].image.save(tmp_path / "one.png")

    def run(*flags):
        places = ["--model", str(tmp_path / "model"), "--output", str(tmp_path / "out")]
        monkeypatch.setattr(sys, "argv", ["images", *places, "--steps", "1", "--batch-size", "2", *map(str, flags)])
        images.main()
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("opening", ["", "thinking it over:"])
def test_only_the_answers_are_labelled(opening, processor, monkeypatch):
    monkeypatch.setattr(processor, "chat_template", TEMPLATE.replace("'assistant:'", f"'assistant:{opening}'"))
    examples = [images.shapes(1)[0]._replace(prompt=x, completion=y) for x, y in (("What?", "A dog"), ("Hm", "No"))]
    labels = images.collate(processor, 99, examples)["labels"]
    assert [processor.decode(row[row != -100]) for row in labels] == ["A dog<end>", "No<end>"]


@pytest.mark.parametrize("data", ["shapes", "a file"])
def test_it_trains_an_adapter_that_stock_loads(data, run, tmp_path, launched):
    record = {"image": "one.png", "prompt": "What?", "completion": "A dot"}
    out = run(*["--data", saved(tmp_path, record, record)] * (data == "a file"))
    assert "tower_attn   triton attention x1" in out and "triton decoder layer x14" in out
    assert "layer_norm_forward" in launched and "layer_norm_backward" not in launched
    stock = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "model")
    adapter = peft.PeftModel.from_pretrained(stock, tmp_path / "out")
    assert all(x.any() and "vision" not in name for name, x in adapter.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize(
    ("change", "length", "message"),
    [
        ({"image": "two.png"}, 99, "line 1: there is no file"),
        ({"prompt": 1}, 99, "line 1: expected"),
        ({}, 9, "--length"),
    ],
)
def test_a_bad_record_is_named(change, length, message, run, tmp_path):
    record = {"image": "one.png", "prompt": "What?", "completion": "A dot"} | change
    with pytest.raises(SystemExit, match=message):
        run("--data", saved(tmp_path, record), "--length", length)
