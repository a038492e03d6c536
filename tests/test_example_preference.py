import copy
import json
import math
import sys

import peft
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from examples import preference
from liger_patch import patch
from tests.hf.models import assert_same, gradients, tiny, with_lora
from tests.support import DEVICE, ON_GPU
from tests.test_example_lora_chat import tokenizer_with

PAIRS = [{"prompt": "Say yes" + "!" * count, "chosen": "yes", "rejected": "Thanks, no"} for count in range(5)]


def batch_of(pairs, tokenizer):
    return preference.collate(preference.encode_pairs(dict(enumerate(pairs)), tokenizer, 99), tokenizer, DEVICE)


def stock_loss(model, batch, beta):
    def answers():
        logits = model(batch["input_ids"], batch["attention_mask"]).logits
        return -F.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none").sum(1)

    with torch.no_grad(), model.disable_adapter():
        reference = answers()
    chosen, rejected = (answers() - reference).view(-1, 2).T
    return -F.logsigmoid(beta * (chosen - rejected)).mean()


def test_a_batch_labels_each_chosen_answer_and_then_its_rejected_one():
    tokenizer = tokenizer_with()
    labelled = [tokenizer.decode(row[row >= 0]) for row in batch_of(PAIRS[:2], tokenizer)["labels"]]
    assert labelled == ["yes<end>", "Thanks, no<end>"] * 2


def test_the_loss_and_gradients_are_those_of_full_stock_logits(launched):
    tokenizer = tokenizer_with()
    capped = tiny("gemma2", vocab_size=len(tokenizer), num_hidden_layers=1, layer_types=["full_attention"])
    stock, batch = with_lora(capped), batch_of(PAIRS[:2], tokenizer)
    patched = patch(copy.deepcopy(stock), padding_free="always")
    ours, expected = preference.dpo_losses(patched, batch, 0.1).mean(), stock_loss(stock, batch, 0.1)
    (ours + expected).backward()
    assert_same({"loss": ours} | gradients(patched), {"loss": expected} | gradients(stock))
    assert launched.count("logprobs_rows") == 3 and abs(expected - math.log(2)) > 1e-3


def test_it_learns_and_saves_what_stock_peft_loads(tmp_path, monkeypatch, capsys, backend):
    backend("triton" if ON_GPU else "torch")  # the interpreter is slow, and the test above has run it
    tokenizer = tokenizer_with()
    for part in (tokenizer, tiny(vocab_size=len(tokenizer), num_hidden_layers=1)):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    options = "--model model --data a.jsonl --output out --steps 3 --batch-size 1 --rank 4 --learning-rate 0.02"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["preference", *options.split()])
    preference.main()
    printed = capsys.readouterr().out.splitlines()
    before, after = (float(line.split()[-1]) for line in printed if line.startswith("held-out loss"))
    assert abs(before - math.log(2)) < 0.02 and after < 0.5
    stock = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model"), "out").to(DEVICE)
    losses = [stock_loss(stock, batch_of([pair], tokenizer), 0.1).item() for pair in PAIRS]
    assert min(abs(loss - after) for loss in losses) < 0.05  # one of them was the held-out pair


@pytest.mark.parametrize(
    ("record", "complaint"),
    [
        ("1", 'line 2: .* under "prompt"'),
        (json.dumps(PAIRS[0] | {"rejected": ["no"]}), 'line 2: .* under "rejected"'),
        (json.dumps(PAIRS[0] | {"rejected": "yes"}), "line 2: .* are the same"),
        ("", "found 1 pairs"),
    ],
)
def test_a_bad_record_is_named_by_its_line(record, complaint, tmp_path):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(PAIRS[0])}\n{record}")
    with pytest.raises(ValueError, match=complaint):
        preference.read_pairs(tmp_path / "a.jsonl")


def test_without_data_it_takes_the_sums_and_names_one_that_is_too_long(tmp_path, monkeypatch):
    tokenizer_with().save_pretrained(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["preference", "--model", "model", "--length", "2"])
    with pytest.raises(SystemExit, match="the sum of 2 and 2, chosen: no answer starts within --length 2"):
        preference.main()
