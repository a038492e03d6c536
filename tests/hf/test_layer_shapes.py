"""The families whose layers differ from Llama's by a table row alone: all of them get what Llama gets."""

import copy

import pytest
import torch

from liger_patch import patch, report
from tests.hf.models import assert_as_stock, batch, padded, with_lora
from tests.hf.test_families import tiny
from tests.hf.test_generation import assert_generates_as_stock, prompts

each_shape = pytest.mark.parametrize("family", ["phi3", "granite", "olmo2", "olmo3", "smollm3", "mistral"])


@each_shape
def test_training_on_graphs(family, replays):
    stock = tiny(family).train()
    model = patch(copy.deepcopy(stock), strict=True)
    model(**batch())
    assert_as_stock(stock, padded(), model)
    assert replays == ["forward", "backward"] and report(model)["padding_free"].modules


@each_shape
def test_lora_with_checkpointing(family, fused):
    stock = with_lora(tiny(family)).train()
    stock.gradient_checkpointing_enable()
    assert_as_stock(stock, padded(), strict=True)
    assert fused == [28, 28]


@each_shape
def test_generate_on_graphs(family, replays):
    assert_generates_as_stock(tiny(family), patch(tiny(family, "sdpa"), strict=True))
    assert replays == ["step"] * 3


def long_phi3():
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 4.0, 5.0]}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 8, **factors}
    return tiny("phi3", rope_parameters=rope, max_position_embeddings=32, original_max_position_embeddings=8)


def test_phi3s_long_rope_on_either_side_of_its_limit_and_across_it(replays):
    stock, model = long_phi3(), patch(long_phi3(), strict=True)
    for length, graphed in ((4, True), (10, True), (7, False), (3, True)):
        replays.clear()
        assert_generates_as_stock(stock, model, prompts((length, 2 if graphed else length), length))
        assert bool(replays) == graphed
    for lengths in ((14, 5), (6, 5)):
        assert_as_stock(stock, padded(lengths), model)


def test_phi3s_residual_dropout_is_stocks(fused):
    stock = tiny("phi3", resid_pdrop=0.3).train()
    model, losses = patch(copy.deepcopy(stock)), []
    for each in (model, stock):
        torch.manual_seed(0)
        losses.append(each(**batch()).loss)
    torch.testing.assert_close(*losses)
    assert not fused and "resid_attn_dropout is active" in str(report(model))
    assert_as_stock(stock.eval(), patched=model.eval())
    assert len(fused) == 2
