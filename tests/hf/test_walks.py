"""A patched decoder walks its modules without recursion. Nobody may be able to tell."""

import copy

import pytest
from torch import nn

from liger_patch import patch
from tests.hf.models import tiny, with_lora


class Secretive(nn.Sequential):
    def named_modules(self, memo=None, prefix="", remove_duplicate=True):
        yield f"{prefix}!", self


def twins():
    stock = with_lora(tiny())
    decoder = stock.get_decoder()
    decoder.layers[0].again, decoder.layers[1].own = decoder.layers[1].mlp, Secretive(nn.ReLU())
    decoder.register_module("absent", None)
    model = patch(copy.deepcopy(stock))
    assert type(model.get_decoder()).named_modules is not nn.Module.named_modules
    return model, stock


@pytest.mark.parametrize("options", [{}, {"prefix": "a"}, {"remove_duplicate": False}])
def test_the_names_and_their_order_are_torchs(options):
    for roots in (models := twins(), [each.get_decoder() for each in models]):
        ours, theirs = ([name for name, _ in each.named_modules(**options)] for each in roots)
        assert ours == theirs and len(ours) > 100


def test_a_child_that_is_replaced_during_the_walk_is_the_one_that_is_visited():
    def names(model):
        for name, module in model.named_modules():
            yield name
            if name.endswith("1.self_attn"):
                module.o_proj = nn.Sequential(nn.Tanh())

    ours, theirs = (list(names(each)) for each in twins())
    assert ours == theirs and any(name.endswith("o_proj.0") for name in ours)


def test_a_walk_that_is_set_on_one_module_is_asked_each_time():
    def names(model):
        shared = model.get_decoder().layers[0].mlp = model.get_decoder().layers[1].mlp
        shared.named_modules = lambda memo, prefix, remove_duplicate: memo.add(shared) or [(f"{prefix}!", shared)]
        return [name for name, _ in model.named_modules()]

    ours, theirs = map(names, twins())
    assert ours == theirs and sum(name.endswith("mlp!") for name in ours) == 2
