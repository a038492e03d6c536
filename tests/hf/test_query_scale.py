"""Ministral 3 scales its queries from a position on, which the fused layer does not."""

import copy

import pytest
import torch

from liger_patch import patch, report
from tests.hf.models import assert_as_stock, assert_same, padded, tiny
from tests.hf.test_vision_language import assert_generates_as_stock
from tests.support import DEVICE

FIRST = 10


def scaled():
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": FIRST}
    return tiny("ministral3", rope_parameters=rope | {"llama_4_scaling_beta": 0.5}, max_position_embeddings=4 * FIRST)


@pytest.mark.parametrize("positions", [True, False])
@pytest.mark.parametrize("length", [FIRST, FIRST + 1])
def test_the_layers_are_fused_up_to_that_position(length, positions, fused, caplog):
    stock, model, inputs = scaled(), patch(scaled(), strict=True), padded((length, 4), length=length)
    inputs |= {"position_ids": torch.arange(length, device=DEVICE)[None]} if positions else {}
    assert_as_stock(stock, inputs, model)
    assert report(model).computed_tokens == length + 4
    assert bool(fused) == (length == FIRST) != ("scales its queries from position 10 on" in caplog.text)


def test_a_cache_counts_towards_it():
    stock, tokens = scaled(), padded((14,))["input_ids"]
    with torch.no_grad():
        models = patch(copy.deepcopy(stock)), stock
        assert_same(*({0: x(tokens[:, 8:], None, None, x(tokens[:, :8], use_cache=True)[1]).logits} for x in models))


@pytest.mark.parametrize(("prompt", "steps"), [(FIRST - 3, 2), (FIRST - 1, 0)])
def test_generation_takes_our_loop_if_it_stays_before(prompt, steps, replays):
    assert_generates_as_stock(scaled(), patch(scaled()), {"input_ids": padded((14,))["input_ids"][:, :prompt]})
    assert replays == ["step"] * steps
