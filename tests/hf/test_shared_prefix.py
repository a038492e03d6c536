"""Rows that start with the same tokens compute them once, with stock's loss and gradients."""

import copy
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from liger_patch import patch, report
from liger_patch.engine.prefixes import find_owners
from tests.hf import test_families
from tests.hf.models import assert_as_accurate_as_stock, assert_as_stock, each_family, results, tiny, with_lora
from tests.support import BF16, DEVICE, tensor

SYSTEM, FIRST, SECOND = [5, 6, 7], [8, 9, 10, 11], [12, 13]
TREE = [SYSTEM + FIRST + [20, 21, 22], SYSTEM + SECOND + [23], SYSTEM + FIRST + [24], SYSTEM + FIRST, [30, 6, 7, 8]]
DISTINCT = 3 + 4 + 3 + 3 + 1 + 4


def rows(texts=TREE, left=0):
    length = max(map(len, texts))
    tokens = tensor([[0] * left + text + [0] * (length - len(text)) for text in texts])
    labels = tokens.masked_fill((tokens == 0) | ((tokens > 0).cumsum(1) == 1), -100)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels, "use_cache": False}


@given(st.lists(st.tuples(st.integers(0, 2), st.lists(st.integers(0, 1), max_size=5)), min_size=1, max_size=6))
def test_each_distinct_prefix_has_one_owner(drawn):
    tokens, real = np.zeros((len(drawn), 7), int), np.zeros((len(drawn), 7), bool)
    for row, (left, text) in enumerate(drawn):
        tokens[row, left : left + len(text)], real[row, left : left + len(text)] = text, True
    prefixes = [(left, *text[: end + 1]) for left, text in drawn for end in range(len(text))]
    pairs = zip(prefixes, find_owners(tokens, np.arange(7), real)[real.ravel()], strict=True)
    assert all((a == b) == (x == y) for (a, x), (b, y) in itertools.combinations(pairs, 2))


@each_family
@pytest.mark.parametrize("left", [0, 2])
def test_a_tree_of_prefixes(family, left, fused, launched):
    model = patch(tiny(family), strict=True)
    assert_as_stock(tiny(family), rows(left=left), model)
    assert fused == [DISTINCT] * 2 and "gather_rows" in launched
    assert (report(model).computed_tokens, report(model)["shared_prefix"].modules) == (DISTINCT, 1)


def test_without_a_mask_and_with_labels_on_padding(fused):
    dense = {name: x for name, x in rows([[*SYSTEM, 8], [*SYSTEM, 9]]).items() if name != "attention_mask"}
    assert_as_stock(tiny(), dense)
    assert_as_stock(tiny(), rows(TREE[:3]) | {"labels": rows(TREE[:3])["input_ids"]})
    assert fused == [5, 5, 18, 18]


def test_the_same_tokens_at_other_positions_are_not_shared(fused):
    assert_as_stock(tiny(), rows(TREE[:3:2]) | {"position_ids": tensor([[*range(10)], [*range(1, 11)]])})
    assert fused == [18, 18]


@pytest.mark.parametrize("kind", ["lora", "checkpointed"])
def test_on_graphs_whatever_is_shared(kind, replays):
    stock = (with_lora(tiny("qwen3")) if kind == "lora" else tiny("gemma2")).train()
    if kind == "checkpointed":
        stock.gradient_checkpointing_enable()
    model = patch(copy.deepcopy(stock))
    model(**rows(TREE[1::3]))
    for texts in (TREE, TREE[1::3], TREE[:4], [TREE[0]] * 4):
        assert_as_stock(stock, rows(texts), model)
    assert replays == ["forward", "backward"] * 4


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_op_by_op_with_a_balancing_loss(family):
    model = patch(test_families.tiny(family))
    assert_as_stock(test_families.tiny(family), rows(), model)
    assert report(model).computed_tokens == DISTINCT


def test_on_plain_torch(backend):
    backend("torch")
    model = patch(tiny("qwen2"))
    assert_as_stock(tiny("qwen2"), rows(), model)
    assert report(model).computed_tokens == DISTINCT


def test_bf16_with_many_copies():
    stock, inputs = tiny().to(BF16), rows([SYSTEM + FIRST + [20 + row] for row in range(24)])
    models = patch(copy.deepcopy(stock)), stock, copy.deepcopy(stock).float()
    assert_as_accurate_as_stock(*(results(each, inputs) for each in models))


def neftune():
    model = tiny()
    model.model.embed_tokens.register_forward_hook(lambda *args: args[2] + torch.rand_like(args[2]))
    return model


def compiled():
    model = tiny()
    model.model.layers[1].compile(backend="eager")
    return model


ASIDE = {"dropout": lambda: with_lora(tiny(), lora_dropout=0.1), "NEFTune": neftune, "compiled": compiled}


@pytest.mark.parametrize("why", ASIDE)
def test_it_steps_aside_where_rows_would_differ(why):
    model = patch(ASIDE[why]()).train()
    logits = model(**rows()).logits
    assert report(model).computed_tokens == report(model).real_tokens and why in report(model)["shared_prefix"].notes[0]
    assert torch.allclose(logits[0, :3], logits[1, :3], atol=1e-5) == (why == "compiled")


def test_it_steps_aside_for_embeddings_a_short_prefix_and_the_switch(fused):
    stock, inputs = tiny(), rows()
    patch(tiny(), shared_prefix=False)(**inputs)
    embeddings = stock.model.embed_tokens(inputs.pop("input_ids")).detach()
    assert_as_stock(stock, inputs | {"inputs_embeds": embeddings + torch.arange(5, device=DEVICE)[:, None, None]})
    assert_as_stock(stock, rows([[5, *range(10, 18)], [5, *range(20, 28)]]))
    assert fused == [35] * 4 + [18] * 2
