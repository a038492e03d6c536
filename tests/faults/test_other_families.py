"""Changes after patching, in the parts that the dense families lack."""

import pytest
from torch import nn
from torch.nn.utils import parametrize, prune

from tests.faults.twins import assert_differ, layer, patched_model, put, step, stock_model, untouched
from tests.hf.models import assert_same
from tests.hf.test_families import tolerance_for


def rerouted(choose):
    return lambda model: layer(model).mlp.gate.register_forward_hook(lambda _, args, out: (*out[:2], choose(out[2])))


def parametrized(path, name):
    return lambda model: parametrize.register_parametrization(layer(model).get_submodule(path), name, nn.Tanh())


CHANGES = {
    "fewer experts a token": ("mixtral", put("layers.0.mlp.gate.top_k", 1)),
    "one expert twice": ("mixtral", rerouted(lambda chosen: 0 * chosen)),
    "pruned experts": ("mixtral", lambda m: prune.l1_unstructured(layer(m).mlp.experts, "down_proj", 0.5)),
    "parametrized experts": ("mixtral", parametrized("mlp.experts", "down_proj")),
    "the experts' activation": ("mixtral", put("layers.0.mlp.experts.act_fn", lambda _: nn.Tanh())),
    "the experts' own gate": ("mixtral", put("layers.0.mlp.experts._apply_gate", lambda _: lambda x: x[:, ::2].tanh())),
    "a parametrized decay": ("qwen3_5", parametrized("linear_attn", "A_log")),
    "a pruned decay": ("qwen3_5", lambda m: prune.l1_unstructured(layer(m).linear_attn, "dt_bias", 0.5)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_counts(name):
    family, change = CHANGES[name]
    stock, model = stock_model(family), patched_model(family)
    for each in (stock, model):
        change(each)
    assert_differ(expected := step(stock), untouched(family))
    assert_same(step(model), expected, tolerance_for(family))


def test_an_index_past_the_last_expert_stands_for_none():
    """Newer transformers reads unwritten memory there, so stock is given a weight of zero in its place."""
    stock, model = stock_model("mixtral"), patched_model("mixtral")
    layer(stock).mlp.gate.register_forward_hook(lambda _, args, out: (out[0], out[1] * (out[2] != 1), out[2]))
    rerouted(lambda chosen: chosen.masked_fill(chosen == 1, 4))(model)
    assert_differ(expected := step(stock), untouched("mixtral"))
    assert_same(step(model), expected)
