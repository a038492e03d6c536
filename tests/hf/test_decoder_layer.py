"""The other model tests run on the fused layer wherever it applies. These cover when it does, and the way round it."""

import pytest
import torch

from liger_patch import ops, patch, reference, registry, report
from tests.hf.models import assert_as_stock, batch, each_family, padded, tiny


@each_family
def test_every_family_is_fused(family, fused):
    patch(tiny(family))(**batch("packed"))
    assert len(fused) == 2


@each_family
def test_with_a_hook_in_every_layer_the_modules_run_and_give_the_same(family, fused, launched):
    model = patch(tiny(family))
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda *_: None)
    assert_as_stock(tiny(family), padded() | {"use_cache": True}, model)
    assert not fused and "attention_dkv" in launched


@pytest.mark.parametrize(
    "path",
    [
        *("input_layernorm", "post_attention_layernorm", "post_feedforward_layernorm"),
        *("self_attn", "self_attn.k_proj", "self_attn.q_norm", "self_attn.o_proj"),
        *("mlp", "mlp.up_proj", "mlp.act_fn", "mlp.down_proj"),
    ],
)
def test_a_hook_inside_a_layer_is_honoured_and_costs_that_layer_alone(path, fused, caplog):
    def scaled(module, args, output):
        return (output[0] * 2, output[1]) if isinstance(output, tuple) else output * 2

    stock, patched = tiny("gemma3_text"), patch(tiny("gemma3_text"))
    for model in (stock, patched):
        model.model.layers[0].get_submodule(path).register_forward_hook(scaled)
    assert_as_stock(stock, patched=patched)
    assert len(fused) == 1 and report(patched)["layer"].modules == 1 and "runs op by op" in caplog.text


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


def test_a_layer_keeps_neither_its_normalised_inputs_nor_its_gated_product():
    model, kept = patch(tiny()), {}
    weights = {each.data_ptr() for each in model.parameters()}

    def note(x):
        if x.data_ptr() not in weights:
            kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes() // 4
        return x

    embeddings = model.model.embed_tokens(batch()["input_ids"])
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        model.model(inputs_embeds=embeddings, use_cache=False)
    # For each token: the stream twice, q, k and v, the heads and their log-sums, gate and up.
    assert sum(kept.values()) == 28 * (2 * (2 * 32 + 128 + 64 + 4 + 2 * 48) + 32) + 2 * 14 * 16


def test_asking_for_hidden_states_costs_no_fusion_then_or_later(fused):
    model = patch(tiny()).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    loss = model(**batch()).loss + model(**batch(), output_hidden_states=True).hidden_states[-1].sum()
    loss.backward()
    assert len(fused) == 4
