"""Backbones whose attention sees both ways, as embedding models have."""

import copy

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModel

from liger_patch import patch, report
from tests.hf.models import assert_as_stock, assert_same, batch, gradients, padded, tiny
from tests.hf.test_families import tiny as tiny_of
from tests.hf.test_vision_language import wiring as wiring

KINDS = {
    "embedding gemma": {"family": "gemma3_text", "use_bidirectional_attention": True},
    "config": {"family": "qwen2", "is_causal": False, "sliding_window": 2},
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def embedding_results(model, inputs):
    """As sentence-transformers trains: the config's cache setting, mean pooling, and a loss outside the model."""
    model.zero_grad()
    real = inputs["attention_mask"][..., None]
    states = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).last_hidden_state
    pooled = F.normalize((states * real).sum(1) / real.sum(1))
    (pooled @ pooled.T).logsumexp(1).mean().backward()
    return {"pooled": pooled.detach()} | gradients(model)


@each_kind
@pytest.mark.parametrize("layout", ["dense", "packed", "left padded", "right padded", "holed"])
def test_layouts(kind, layout, wiring):
    stock = tiny(attention="sdpa", **KINDS[kind])
    for padding_free in (True, False):
        model = patch(copy.deepcopy(stock), strict=True, padding_free=padding_free)
        assert_as_stock(stock, batch(layout), model)
        assert bool(report(model)["attention"].modules) == (padding_free or layout != "holed")


@pytest.mark.parametrize(("padding_free", "tokens"), [(True, 42), ("always", 28)])
def test_an_embedding_model_on_the_fused_layer(padding_free, tokens, fused, caplog):
    stock = tiny(auto=AutoModel, **KINDS["embedding gemma"]).train()
    model = patch(copy.deepcopy(stock), strict=True, padding_free=padding_free)
    assert_same(*(embedding_results(each, padded()) for each in (model, stock)))
    assert fused == [tokens] * 2 and "liger_patch:" not in caplog.text
    with torch.no_grad():
        inputs = {name: x for name, x in padded(side="left").items() if name[0] in "ia"}
        real = inputs["attention_mask"] == 1
        assert_same(*({0: each.eval()(**inputs).last_hidden_state[real]} for each in (model, stock)))
    assert report(model)["layer"].modules == 2


def test_on_graphs(replays):
    stock = tiny(**KINDS["config"]).train()
    model = patch(copy.deepcopy(stock))
    model(**batch())
    for inputs in (batch(), padded()):
        assert_as_stock(stock, inputs, model)
    assert replays == ["forward", "backward"] * 2


def test_rows_that_start_alike_share_nothing(wiring):
    inputs, model = padded((14, 11)), patch(tiny())
    inputs["input_ids"][1, :8] = inputs["input_ids"][0, :8]
    assert_as_stock(tiny(), inputs | {"is_causal": False}, model)
    assert report(model).computed_tokens == 25


def test_gemma4(wiring):
    stock = tiny_of("gemma4_text", use_bidirectional_attention="all")
    model = patch(copy.deepcopy(stock), strict=True)
    assert_as_stock(stock, padded(), model, tolerance=2e-4)
    assert report(model).computed_tokens == 28


def test_modules_that_alone_say_so_keep_stocks_attention(wiring, caplog):
    stock = tiny(attention="sdpa")
    for layer in stock.model.layers:
        layer.self_attn.is_causal = False
    assert_as_stock(stock)
    assert "attention is not causal" in caplog.text
