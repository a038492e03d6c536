import copy
import math

import peft
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from examples import data, preference
from liger_patch import patch
from tests.hf import test_families
from tests.hf.models import assert_same, gradients, tiny, with_lora
from tests.support import DEVICE, ON_GPU
from tests.test_example_data import saved
from tests.test_example_lora_chat import chat, run, tokenizer_with

PAIRS = [{"prompt": "Say yes" + "!" * count, "chosen": "yes", "rejected": "Thanks, no"} for count in range(5)]


def batch_of(pairs, tokenizer):
    pairs = [data.from_pair("here", pair) for pair in pairs]
    return preference.collate(preference.encode_pairs(pairs, tokenizer, 99), tokenizer, DEVICE)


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
    pairs = [PAIRS[0], {"prompt": chat("a", "b", "c"), "chosen": chat("c", "yes")[1:], "rejected": "Thanks, no"}]
    labelled = [tokenizer.decode(row[row >= 0]) for row in batch_of(pairs, tokenizer)["labels"]]
    assert labelled == ["yes<end>", "Thanks, no<end>"] * 2


@pytest.mark.parametrize("family", ["granite", "gemma3", "paligemma", "gemma3n", "gemma4"])
def test_what_a_family_does_to_its_logits_counts(family, backend):
    backend("torch")
    model, tokens = test_families.tiny(family), torch.arange(10, 22, device=DEVICE)[None]
    text = model.config.get_text_config()
    setattr(text, *(("logits_scaling", 0.1) if family == "granite" else ("final_logit_softcapping", 0.05)))
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    expected = -F.cross_entropy(model(**batch).logits[0, :-1], tokens[0, 1:], reduction="sum")
    torch.testing.assert_close(preference.answer_logprobs(model, batch | {"labels": tokens})[0], expected)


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
    saved(tmp_path, *PAIRS)
    options = "--model model --data a.jsonl --output out --steps 3 --batch-size 1 --rank 4 --learning-rate 0.02"
    run(preference, options, tmp_path, monkeypatch)
    printed = capsys.readouterr().out.splitlines()
    before, after = (float(line.split()[-1]) for line in printed if line.startswith("held-out loss"))
    assert abs(before - math.log(2)) < 0.02 and after < 0.5
    stock = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model"), "out").to(DEVICE)
    losses = [stock_loss(stock, batch_of([pair], tokenizer), 0.1).item() for pair in PAIRS]
    assert min(abs(loss - after) for loss in losses) < 0.05  # one of them was the held-out pair


@pytest.mark.parametrize(
    ("options", "complaint"),
    [("--length 2", "the sum of 2 and 2, chosen: no answer starts within --length 2"), ("--data a.jsonl", "found 1 ")],
)
def test_too_short_a_length_or_too_few_pairs_stop_the_run(options, complaint, tmp_path, monkeypatch):
    tokenizer_with().save_pretrained(tmp_path / "model")
    saved(tmp_path, PAIRS[0])
    with pytest.raises(SystemExit, match=complaint):
        run(preference, f"--model model {options}", tmp_path, monkeypatch)
