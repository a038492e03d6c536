"""Calls under the default `use_cache`: the layers stay fused, and whoever reads the cache gets stock's."""

import copy

import pytest
from transformers import AutoModel

from liger_patch import patch, report
from liger_patch.hf.read.inputs import cache_of
from tests.hf import test_families
from tests.hf.models import assert_same, gradients, padded, tiny, with_lora
from tests.stacks.common import assert_same_run, rows, trained, trainer_for, watch

INPUTS = ("input_ids", "attention_mask")


def contents(output, real):
    pairs = [(each.keys, each.values) for each in cache_of(output).layers]
    return [x * real[:, None, -x.shape[2] :, None] for pair in pairs for x in pair]


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "lora"])
def test_an_own_loss_that_also_reads_the_cache(family, fused):
    stock, inputs = (with_lora(tiny()) if family == "lora" else tiny(family)).train(), padded((14, 9))
    real, found = inputs["attention_mask"], []
    for model in (patch(copy.deepcopy(stock), strict=True), stock):
        output = model(**{name: inputs[name] for name in INPUTS})
        kept = contents(output, real)
        (output.logits[real.bool()].square().mean() + sum(x.sin().mean() for x in kept)).backward()
        found.append(dict(enumerate(kept)) | gradients(model))
    assert_same(*found)
    assert fused == [28, 28]


def test_an_embedding_model_on_graphs(replays):
    stock, inputs = tiny(auto=AutoModel).train(), padded((14, 9))
    model, real = patch(copy.deepcopy(stock), strict=True), inputs["attention_mask"]
    for _ in range(2):
        found = []
        for each in (model, stock):
            each.zero_grad()
            output = each(**{name: inputs[name] for name in INPUTS})
            output.last_hidden_state[real.bool()].sin().mean().backward()
            found.append(dict(enumerate(contents(output, real))) | gradients(each))
        assert_same(*found)
    assert replays == ["forward", "backward"]


def test_a_training_calls_cache_is_continued_with_gradients(fused, caplog):
    stock, tokens, found = tiny("qwen2").train(), padded((14, 14))["input_ids"], []
    for model in (patch(copy.deepcopy(stock)), stock):
        cache = cache_of(model(tokens[:, :9]))
        model(tokens[:, 9:], None, None, cache).logits.square().mean().backward()
        found.append(gradients(model))
    assert_same(*found)
    assert fused == [18, 18] and "continues a cache with gradients on" in caplog.text


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "gemma3"])
def test_a_multimodal_class_under_trainer(family, tmp_path):
    def run(model):
        trainer = trainer_for(model, tmp_path, max_steps=1)
        trainer.train_dataset = [row | {"input_ids": row["input_ids"].clamp(min=4)} for row in rows()]
        return trained(trainer)

    model = patch(test_families.tiny(family, "sdpa"), strict=True)
    with watch() as seen:
        ours = run(model)
    seen.assert_fused()
    assert len(seen.layers) == report(model)["layer"].modules == 2
    assert_same_run(ours, run(test_families.tiny(family)))
