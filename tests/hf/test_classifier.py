"""A sequence classifier reads one position a row, so it drops its padding with or without gradients."""

import copy
import pickle

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from liger_patch import patch, unpatch
from tests.hf.models import assert_as_stock, assert_same, padded, tiny
from tests.support import tensor


def classifier(**changes):
    return tiny(attention="sdpa", auto=AutoModelForSequenceClassification, num_labels=3, **changes)


@pytest.mark.parametrize("side", ["left", "right"])
def test_training_and_evaluation(side, fused):
    stock, inputs = classifier().train(), padded(side=side) | {"labels": tensor([0, 2, 1])}
    model = pickle.loads(pickle.dumps(patch(copy.deepcopy(stock), strict=True)))
    assert_as_stock(stock, {name: x for name, x in inputs.items() if name != "use_cache"}, model)
    del inputs["labels"]
    with torch.no_grad():
        assert_same(*({0: each.eval()(**inputs).logits} for each in (model, stock)))
    assert fused == [28] * 4 and type(unpatch(model)) is type(stock)


def test_it_may_pool_a_position_that_the_mask_leaves_out(fused):
    """As it does when the config's pad token is not the tokenizer's."""
    assert_as_stock(classifier(pad_token_id=1), padded() | {"labels": tensor([0, 2, 1])})
    assert fused == [30, 30]


def test_a_hook_on_the_scores_sees_every_position(fused):
    stock = classifier()
    stock.score.register_forward_hook(lambda module, args, out: out + out.mean(1, keepdim=True))
    assert_as_stock(stock, padded() | {"labels": tensor([0, 2, 1])})
    assert fused == [42, 42]
