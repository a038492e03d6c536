"""The other model tests run on the fused layer wherever it applies. These cover when it does, and the way round it."""

import pytest
import torch

from liger_patch import ops, patch, reference, registry, report
from liger_patch.ops import _half_layers as halves
from tests.hf.models import assert_as_stock, batch, each_family, tiny


@pytest.fixture
def fused(monkeypatch):
    """One entry for each fused half that has run."""
    times, project = [], halves._project
    monkeypatch.setattr(halves, "_project", lambda *args: (times.append(1), project(*args))[1])
    return times


@each_family
def test_every_family_is_fused(family, fused):
    patch(tiny(family))(**batch("packed"))
    assert len(fused) == 4


@each_family
def test_with_a_cache_the_modules_run_and_give_the_same(family, fused, launched):
    assert_as_stock(tiny(family), batch("right padded") | {"use_cache": True})
    assert not fused and "attention_dkv" in launched


@pytest.mark.parametrize(
    "path", ["input_layernorm", "self_attn", "self_attn.k_proj", "self_attn.q_norm", "mlp", "mlp.up_proj", "mlp.act_fn"]
)
def test_a_hook_inside_a_layer_is_honoured_and_costs_that_layer_alone(path, fused, caplog):
    def scaled(module, args, output):
        return (output[0] * 2, output[1]) if isinstance(output, tuple) else output * 2

    stock, patched = tiny("qwen3"), patch(tiny("qwen3"))
    for model in (stock, patched):
        model.model.layers[0].get_submodule(path).register_forward_hook(scaled)
    assert_as_stock(stock, patched=patched)
    assert len(fused) == 2 and report(patched)["layer"].modules == 1 and "runs op by op" in caplog.text


@pytest.mark.parametrize("path", ["self_attn.o_proj", "mlp.down_proj", "post_feedforward_layernorm"])
def test_the_modules_after_each_half_are_called(path, fused):
    stock, patched = tiny("gemma3_text"), patch(tiny("gemma3_text"))
    for model in (stock, patched):
        model.model.layers[0].get_submodule(path).register_forward_hook(lambda module, args, output: output.tanh())
    assert_as_stock(stock, patched=patched)
    assert len(fused) == 4


def test_a_users_own_implementation_of_an_op_is_not_gone_around(fused, monkeypatch):
    monkeypatch.setattr(registry, "_table", {op: dict(entries) for op, entries in registry._table.items()})
    monkeypatch.setattr(registry, "_pinned", {})
    monkeypatch.setattr(registry, "_choices", {})
    calls = []
    ops.register(
        ops.Implementation("swiglu", "mine", lambda *x: (calls.append(1), reference.swiglu(*x))[1], priority=50)
    )
    ops.pin("swiglu", "mine")
    assert_as_stock(tiny())
    assert len(calls) == 2 and not fused


def test_a_weight_of_another_dtype_raises_as_in_stock():
    model = patch(tiny())
    model.model.layers[0].mlp.up_proj.half()
    with pytest.raises(RuntimeError, match="same dtype"):
        model(**batch())


def test_a_frozen_layer_keeps_no_more_than_it_must():
    def saved_elements(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (sizes.append(x.numel()), x)[1], lambda x: x):
            model.model(batch()["input_ids"], use_cache=False)
        return sum(sizes)

    model = patch(tiny())
    training = saved_elements(model)
    model.model.layers.requires_grad_(False)
    assert training - saved_elements(model) == 2 * 28 * (2 * 32 + 64 + 48)  # the inputs of its matmuls


def test_asking_for_hidden_states_costs_no_fusion_then_or_later(fused):
    model = patch(tiny()).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    loss = model(**batch()).loss + model(**batch(), output_hidden_states=True).hidden_states[-1].sum()
    loss.backward()
    assert len(fused) == 16
