"""Gemma 4's layers in the engine: shared keys and values, per-layer inputs, a scalar, and heads of two sizes."""

import copy
import functools

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, StaticCache

from liger_patch import patch, report
from liger_patch.testing.accuracy import assert_accurate
from tests.hf import models, test_families
from tests.hf.models import assert_as_accurate_as_stock, assert_same, batch, padded, results, with_lora
from tests.hf.test_generation import DETAILED, assert_generates_as_stock, generate, prompts
from tests.hf.test_shared_prefix import DISTINCT, rows
from tests.support import BF16, DEVICE, FP32, ON_GPU

SLIDING, FULL = "sliding_attention", "full_attention"
# Two layers borrow the sliding layer's keys, so that their gradients must be summed.
SHARING = {"layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL], "num_kv_shared_layers": 3}
SHARING |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 64, "use_double_wide_mlp": True}
UNIFIED = {"layer_types": [SLIDING, FULL], "attention_k_eq_v": True, "num_global_key_value_heads": 1}
LAYERS = {"gemma4_text": 5, "gemma4_unified_text": 2}
each_kind = pytest.mark.parametrize("family", LAYERS)
assert_as_stock = functools.partial(models.assert_as_stock, tolerance=2e-4)


def tiny(family="gemma4_text", attention="eager", **changes):
    settings = {"num_hidden_layers": LAYERS[family], "sliding_window": 5, "global_head_dim": 32}
    model = models.tiny(family, attention, **settings | (SHARING if family == "gemma4_text" else UNIFIED) | changes)
    for index, layer in enumerate(model.model.layers):
        layer.layer_scalar.fill_(0.6 + 0.2 * index)
        layer.self_attn.q_norm.weight.data *= 0.25  # the scores are not scaled, and large ones magnify rounding
    return model


@each_kind
def test_loss_and_gradients_without_the_padding(family, fused):
    assert_as_stock(tiny(family), padded(), patch(tiny(family, "sdpa"), strict=True))
    assert fused == [28] * LAYERS[family]


@each_kind
def test_lora_with_checkpointing_on_graphs(family, replays):
    stock = with_lora(tiny(family)).train()
    model = patch(copy.deepcopy(stock), strict=True)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model(**batch())
    assert_as_stock(stock, padded(), model)
    assert replays == ["forward", "backward"]


def test_a_shared_prefix(fused):
    assert_as_stock(tiny(), rows(), strict=True)
    assert fused == [DISTINCT] * 5


@pytest.mark.parametrize("trained", ["layers.0.self_attn.v_proj", "embed_tokens_per_layer"])
def test_a_gradient_that_comes_through_side_inputs(trained, fused):
    stock = tiny()
    for name, parameter in stock.named_parameters():
        parameter.requires_grad_(trained in name)
    assert_as_stock(stock, batch("packed"), strict=True)
    assert len(fused) == 5


@pytest.mark.parametrize("hooked", [0, 2], ids=["a lender", "a borrower"])
def test_fused_layers_share_keys_with_others(hooked, fused):
    stock = tiny().train()
    stock.model.layers[hooked].self_attn.q_proj.register_forward_hook(lambda module, args, out: 2 * out)
    model = patch(copy.deepcopy(stock))
    model.gradient_checkpointing_enable()
    assert_as_stock(stock, batch(), model)
    assert len(fused) == 4


def test_the_last_logits_alone(replays, launched):
    """Newer transformers then gives the borrowing layers fewer queries than keys."""
    stock, inputs = tiny().train(), {"input_ids": batch()["input_ids"], "use_cache": False, "logits_to_keep": 3}
    model = patch(copy.deepcopy(stock), strict=True)
    for _ in range(2):
        assert_as_stock(stock, inputs, model, lambda output: output.logits.sin().sum())
    assert replays == ["forward", "backward"] and "rope_rotate" not in launched


def test_the_per_layer_inputs_get_their_gradient_in_one_piece():
    loss = patch(tiny().train())(**batch()).loss
    nodes = [loss.grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each is not None and each not in nodes]
    names = [node.name() for node in nodes]
    assert names.count("UnbindBackward0") == 1 and "SelectBackward0" not in names


def test_a_trained_scalar_is_left_to_stock(fused):
    stock = tiny("gemma4_unified_text")
    model = patch(copy.deepcopy(stock))
    for each in (stock, model):
        each.model.layers[0].layer_scalar = torch.nn.Parameter(each.model.layers[0].layer_scalar)
    assert_as_stock(stock, batch(), model)
    assert len(fused) == 1 and "layer_scalar is trained" in str(report(model))


@pytest.mark.parametrize("autocast", [False, True])
def test_bf16(autocast, fused):
    exact = tiny().to(BF16).float()
    plain = copy.deepcopy(exact) if autocast else copy.deepcopy(exact).to(BF16)
    with torch.autocast(torch.device(DEVICE).type, BF16, autocast):
        found = [results(each, batch()) for each in (patch(copy.deepcopy(plain), strict=True), plain)]
    assert_as_accurate_as_stock(*found, results(exact, batch()))
    assert len(fused) == 5


def test_qlora(fused, tmp_path, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("bitsandbytes").nn.modules, "has_avx512bf16", lambda: False)
    tiny().save_pretrained(tmp_path)
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "attn_implementation": "eager"}
    stock, model = (
        with_lora(AutoModelForCausalLM.from_pretrained(tmp_path, device_map={"": DEVICE}, **options)).train()
        for _ in range(2)
    )
    assert_as_stock(stock, padded(), patch(model, strict=True))
    assert len(fused) == 5


def test_a_training_call_fills_the_cache_and_returns_the_shared_keys(fused):
    stock, inputs = tiny(), batch() | {"use_cache": True, "return_shared_kv_states": True}

    def loss_of(output):
        return output.loss + sum(k.sin().sum() + v.cos().sum() for k, v in output.shared_kv_states.values()) / 100

    def remembered(output):
        return loss_of(output) + output.past_key_values.layers[1].values.sin().mean()

    assert_as_stock(stock, inputs, loss_of=remembered, strict=True)
    assert len(fused) == 5


@each_kind
def test_generate_past_the_window_and_on_from_the_returned_cache(family, replays):
    stock = tiny(family).eval()
    outputs = assert_generates_as_stock(stock, patch(tiny(family, "sdpa").eval(), strict=True))
    assert replays == ["step"] * 3
    mask = torch.nn.functional.pad(prompts()["attention_mask"], (0, 4), value=1)
    logits = [
        stock(input_ids=each.sequences[:, -1:], attention_mask=mask, past_key_values=each.past_key_values).logits
        for each in outputs
    ]
    assert_same(*({0: each} for each in logits))


def test_a_step_with_adapters_takes_few_launches(replays, launched):
    stock = with_lora(tiny()).eval()
    assert_generates_as_stock(stock, max_new_tokens=2)
    assert replays == ["step"] and ("glu_forward" in launched) == ON_GPU  # there, fp32 goes to cuBLAS


def test_generate_in_bf16(replays):
    exact = tiny().to(BF16).float().eval()
    plain = copy.deepcopy(exact).to(BF16)
    tokens = generate(exact, max_new_tokens=3)[:, 8:].tolist()
    forced = {"prefix_allowed_tokens_fn": lambda row, so_far: [tokens[row][len(so_far) - 8]], "max_new_tokens": 3}
    outputs = [generate(each, **DETAILED | forced) for each in (patch(copy.deepcopy(plain)), plain, exact)]
    assert_accurate(
        *(torch.stack(each.logits).to(dtype) for each, dtype in zip(outputs, (BF16, BF16, FP32), strict=True))
    )
    assert replays == ["step"] * 2


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_continuing_transformers_cache(static, launched):
    stock, tokens, found = tiny().eval(), batch()["input_ids"], []
    for model in (patch(copy.deepcopy(stock), strict=True), stock):
        cache, logits = StaticCache(stock.config, 16) if static else None, {}
        for start, end in ((0, 7), (7, 10), (10, 11)):
            output = model(input_ids=tokens[:, start:end], past_key_values=cache, use_cache=True)
            cache, logits[start] = output.past_key_values, output.logits
        found.append(logits)
    assert_same(*found)
    assert launched.count("head_rope_forward") == 3 * 5


@pytest.mark.parametrize("family", ["gemma4", "gemma4_unified"])
def test_through_the_multimodal_class(family, replays):
    stock = test_families.tiny(family)
    model, tokens = patch(copy.deepcopy(stock), strict=True), batch()["input_ids"].clamp(min=4)
    assert_as_stock(stock, {"input_ids": tokens, "labels": tokens}, model)
    assert report(model)["layer"].modules == stock.config.text_config.num_hidden_layers
    assert torch.equal(*(generate(each, {"input_ids": tokens}, max_new_tokens=2) for each in (model, stock)))
    assert replays == ["step"]


def test_asking_for_the_routers_probabilities_costs_the_fused_layer():
    stock = tiny(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=8)
    model = patch(copy.deepcopy(stock), strict=True)
    outputs = [each.model(batch()["input_ids"], output_router_logits=True, use_cache=False) for each in (model, stock)]
    assert outputs[0].keys() == outputs[1].keys()
    assert_same(*({0: each.last_hidden_state} for each in outputs), 2e-4)
    assert "probabilities" in report(model)["layer"].notes[0]
