"""Models with experts, in the fused layer and outside it."""

import copy

import pytest
import torch

from liger_patch import patch, report
from liger_patch.hf.families import decoder_of
from liger_patch.hf.read import experts as read
from tests.hf import test_families
from tests.hf.models import assert_same, batch, padded, results, with_lora
from tests.hf.test_generation import assert_generates_as_stock, prompts
from tests.support import exhaustive

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
each_family = pytest.mark.parametrize(
    "family", ["qwen2_moe", "gpt_oss", "gemma4_text", *exhaustive("qwen3_moe", "mixtral", "qwen3_next", "qwen3_5_moe")]
)


def tiny(family="qwen3_moe", **changes):
    return test_families.tiny(family, "eager", **changes).train()


def adapted(family="qwen3_moe", targets=STACKS, **changes):
    return with_lora(tiny(family, **changes), target_modules=["q_proj"], target_parameters=targets)


def assert_as_stock(stock, model, inputs):
    assert_same(
        *(results(each, inputs) for each in (model, stock)), test_families.tolerance_for(stock.config.model_type)
    )


@each_family
def test_lora_on_the_experts_and_the_router_builds_no_weight(family, fused, launched, monkeypatch):
    router = {"gpt_oss": ["router.weight"], "gemma4_text": []}.get(family, ["mlp.gate.weight"])
    stock, inputs = adapted(family, STACKS + router), padded()
    stock.gradient_checkpointing_enable({"use_reentrant": False})
    model = patch(copy.deepcopy(stock), strict=True)
    assert_as_stock(stock, model, inputs)
    assert fused == [28] * len(decoder_of(model.get_base_model()).layers) and "experts_outer" in launched
    monkeypatch.setattr(torch.nn.utils.parametrize, "register_parametrization", None)
    model(**inputs)
    assert report(model)["lora"].implementation == "triton" and not report(model)["lora"].notes


def test_an_adapter_that_is_switched_off_or_merged(fused):
    stock = adapted()
    model = patch(copy.deepcopy(stock), strict=True)
    with stock.disable_adapter(), model.disable_adapter(), torch.no_grad():
        torch.testing.assert_close(model(**batch()).loss, stock(**batch()).loss)
    expected = stock(**batch()).loss
    model.merge_adapter()
    torch.testing.assert_close(model(**batch()).loss, expected)
    assert len(fused) == 4


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_the_routers_logits_and_the_balancing_loss(training, use_cache, fused):
    stock, inputs = tiny("qwen2_moe", mlp_only_layers=[]).train(training), padded() | {"use_cache": use_cache}
    with torch.set_grad_enabled(training):
        ours, theirs = (each(**inputs) for each in (patch(copy.deepcopy(stock), strict=True), stock))
    real = inputs["attention_mask"].flatten().bool()
    torch.testing.assert_close(*([x[real] for x in each.router_logits] for each in (ours, theirs)))
    torch.testing.assert_close(ours.aux_loss, theirs.aux_loss)
    assert len(fused) == 2 and (ours.past_key_values is not None) == use_cache


def test_graphs_follow_the_routing_of_each_batch(replays):
    stock = adapted()
    model = patch(copy.deepcopy(stock))
    model(**batch())
    for inputs in (batch("packed"), padded((14, 3, 14, 9)), padded((2, 7), "left")):
        assert_as_stock(stock, model, inputs)
    assert replays == ["forward", "backward"] * 3


def test_one_expert_takes_every_token(fused):
    stock = tiny(num_experts_per_tok=1, norm_topk_prob=False)
    stock.model.embed_tokens.weight.data[:, 0] = 50
    for layer in stock.model.layers:
        layer.post_attention_layernorm.weight.data[0], layer.mlp.gate.weight.data[2, 0] = 1, 1
    assert_as_stock(stock, patch(copy.deepcopy(stock), strict=True), batch())
    assert stock.model.layers[0].mlp.experts.down_proj.grad.flatten(1).any(1).tolist() == [False, False, True, False]
    assert len(fused) == 2


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("lora", [False, True])
def test_a_hooked_router_is_called_and_the_experts_keep_our_op(family, lora, fused, launched):
    stock = adapted(family) if lora else tiny(family)
    for layer in stock.get_decoder().layers:
        read.router_of(layer).register_forward_hook(lambda module, _, found: (found[0], 2 * found[1], found[2]))
    assert_as_stock(stock, model := patch(copy.deepcopy(stock), strict=True), batch())  # as 0.4.0 took it
    assert not fused and "experts_product" in launched and "is hooked" in str(report(model)["layer"])


def test_mixtrals_noise_is_stocks(fused):
    stock = tiny("mixtral", router_jitter_noise=0.2)
    model = patch(copy.deepcopy(stock))
    torch.testing.assert_close(*((torch.manual_seed(1), each(**batch()).loss)[1] for each in (model, stock)))
    assert not fused and "adds noise" in str(report(model)["layer"])


def test_a_number_of_experts_that_is_changed_after_patching(fused):
    stock = tiny(output_router_logits=False)
    (model := patch(copy.deepcopy(stock)))(**batch())
    for each in (stock, model):
        each.model.layers[1].mlp.gate.top_k = 3
    assert_as_stock(stock, model, batch())
    assert len(fused) == 4


@each_family
@pytest.mark.parametrize("lora", [False, True])
def test_generation(family, lora, replays, launched):
    stock = (adapted(family) if lora else tiny(family)).eval()
    stock.config.get_text_config().output_router_logits = False
    model = patch(copy.deepcopy(stock), strict=True)
    assert_generates_as_stock(stock, model, prompts((5, 3) if lora else (5, 3, 4)))
    assert "step" in replays and "experts_route" in launched
