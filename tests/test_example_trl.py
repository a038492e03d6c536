"""The two examples that go through TRL."""

import importlib
import sys

import peft
import pytest
from transformers import AutoModelForCausalLM

from tests.hf.models import tiny
from tests.stacks.conftest import fresh_accelerate  # noqa: F401
from tests.test_example_data import saved
from tests.test_example_lora_chat import chat, tokenizer_with

pytest.importorskip("trl"), pytest.importorskip("bitsandbytes")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # TRL would send telemetry
    tokenizer = tokenizer_with()
    tokenizer.eos_token = "<end>"
    tiny(vocab_size=len(tokenizer), num_hidden_layers=1).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")

    def run(script, *flags):
        places = ["--model", str(tmp_path / "model"), "--output", str(tmp_path / "out")]
        monkeypatch.setattr(sys, "argv", [script, *places, "--steps", "1", "--batch-size", "1", *map(str, flags)])
        importlib.import_module(f"examples.{script}").main()
        stock = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
        adapter = peft.PeftModel.from_pretrained(stock, tmp_path / "out")
        assert all(x.any() for name, x in adapter.named_parameters() if "lora_B" in name)
        return capsys.readouterr().out

    return run


def test_qlora(run, tmp_path):
    chats = [{"messages": chat("Say yes", "yes" * count)} for count in (1, 2)]
    assert "triton decoder layer x7" in run("qlora_sft", "--data", saved(tmp_path, *chats))


def test_qlora_names_a_record_that_is_no_chat(run, tmp_path):
    with pytest.raises(SystemExit, match=r"line 1.*expected a chat"):
        run("qlora_sft", "--data", saved(tmp_path, {"text": "a"}, {"text": "b"}))


def test_grpo(run, backend, monkeypatch):
    backend("torch")
    monkeypatch.setattr("examples.grpo.reward", lambda completion_ids, **_: [float(x[0]) for x in completion_ids])
    assert "linear_cross_entropy" not in run("grpo")  # the report is of TRL's call


def test_grpos_reward():
    answers = [[{"content": text}] for text in ("7", "3 + 4 is 7", "8")]
    assert importlib.import_module("examples.grpo").reward(answers, sum=[7] * 3) == pytest.approx([0.98, 0.9, -0.02])
