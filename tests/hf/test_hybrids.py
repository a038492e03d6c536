"""Qwen3.5 and Qwen3-Next. Stock lets packed documents leak, so those are compared with each document alone."""

import copy
import functools
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from liger_patch import ops, patch, report
from liger_patch.hf.families import FAMILIES, decoder_of
from liger_patch.hf.generate import decode_runner
from liger_patch.hf.install import verification
from tests.hf import test_families
from tests.hf.models import assert_as_accurate_as_stock, assert_same, batch, gradients, padded, results, with_lora
from tests.hf.test_generation import DETAILED, assert_generates_as_stock, generate, prompts
from tests.support import BF16, DEVICE, ON_GPU, exhaustive, tensor

TOLERANCE = test_families.tolerance_for("qwen3_5")
DENSE = ("text", "multimodal", "next")
each_dense = pytest.mark.parametrize("kind", DENSE)
each_kind = pytest.mark.parametrize("kind", [*DENSE, "experts", *exhaustive("next with experts")])


def tiny(kind="text", attention="eager", **changes):
    family = {"experts": "qwen3_5_moe", "next": "qwen3_next", "next with experts": "qwen3_next"}.get(kind, "qwen3_5")
    changes = {"output_router_logits": False, "linear_num_key_heads": 2, "linear_num_value_heads": 4} | changes
    model = test_families.tiny(family, attention, **changes | ({"num_experts": 0} if kind == "next" else {}))
    if kind == "text":
        whole, model = model, AutoModelForCausalLM.from_config(model.config.text_config, attn_implementation=attention)
        model.model.load_state_dict(whole.model.language_model.state_dict())
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # as drawn, a state is gone after one token
            parameter.data.uniform_(-3, 0)
    return model.to(DEVICE).train()


def assert_as_stock(stock, model, inputs, **options):
    assert_same(*(results(each, inputs, **options) for each in (model, stock)), TOLERANCE)


def alone(stock, inputs):
    """The loss and gradients of a packed batch, from one call for each of its documents."""
    stock.zero_grad()
    pairs = zip(inputs["input_ids"], inputs["position_ids"], strict=True)
    documents = [x for row, at in pairs for x in row.tensor_split((at == 0).nonzero()[1:, 0].tolist())]
    count = sum(len(each) - 1 for each in documents)
    outputs = [stock(input_ids=x[None], labels=x[None], num_items_in_batch=count, use_cache=False) for x in documents]
    (loss := sum(each.loss for each in outputs)).backward()
    logits = torch.cat([each.logits[0] for each in outputs]).view(*inputs["input_ids"].shape, -1)
    return {"loss": loss.detach(), "logits": logits.detach()} | gradients(stock)


def packed():
    inputs = batch("packed")
    return inputs | {"labels": inputs["labels"].masked_fill(inputs["position_ids"] == 0, -100)}


@each_kind
def test_packed_documents_equal_each_one_alone(kind, launched, caplog):
    stock = tiny(kind)
    assert_same(results(patch(copy.deepcopy(stock), strict=True), packed()), alone(stock, packed()), TOLERANCE)
    assert "delta_gradients" in launched and "liger_patch:" not in caplog.text
    assert "head_rope_backward" in launched


@pytest.mark.parametrize("way", ["no kernels", "four axes", "flash", "a hook", "compiled"])
def test_packed_documents_stay_apart_in_other_ways(way, backend, caplog):
    stock, inputs = tiny(), packed()
    model = patch(copy.deepcopy(stock))
    if way == "flash":  # as TRL's collator packs them, and with the default `use_cache`
        inputs = {name: inputs[name][1:] for name in ("input_ids", "labels", "position_ids")}
        model.config._attn_implementation_internal = "flash_attention_2"
    expected = alone(stock, inputs)
    if way == "flash":
        inputs |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), tensor([0, 1, 5, 14], torch.int32))
        inputs |= {"max_length_q": 9, "max_length_k": 9, "seq_idx": (inputs["position_ids"] == 0).cumsum(1).int()}
    if way == "four axes":
        inputs["position_ids"] = inputs["position_ids"].expand(4, -1, -1)
    if way == "a hook":
        model.model.layers[0].linear_attn.in_proj_z.register_forward_hook(lambda *_: None)
    if way == "no kernels":
        backend("torch")
    if way == "compiled":
        torch.compiler.reset()
        model.compile(fullgraph=True, backend="aot_eager")
    assert_same(results(model, inputs), expected, TOLERANCE)
    assert "see each other" not in caplog.text


@each_kind
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_dropped(kind, side, launched):
    stock = tiny(kind)
    assert_as_stock(stock, model := patch(tiny(kind, "sdpa"), strict=True), padded((14, 1, 9), side))
    assert report(model).computed_tokens == report(model).real_tokens == 24 and "delta_gradients" in launched
    assert report(model)["layer"].modules == 2 and report(model)["delta_rule"].modules == 1


@pytest.mark.parametrize("kind", ["text", "experts"])
@pytest.mark.parametrize("layout", ["right padded", "left padded", "holed"])
def test_padding_that_is_kept_or_labelled(layout, kind):
    stock = tiny(kind, "sdpa")
    for padding_free in (True, False):
        assert_as_stock(stock, patch(copy.deepcopy(stock), padding_free=padding_free), batch(layout))


@pytest.mark.parametrize("kind", ["text", *exhaustive("next")])
@pytest.mark.parametrize("adapted", [False, True])
def test_graphs_serve_other_lengths_and_documents(kind, adapted, replays):
    stock = with_lora(tiny(kind)) if adapted else tiny(kind)
    if adapted:
        stock.gradient_checkpointing_enable()
    model = patch(copy.deepcopy(stock), strict=True)
    model(**batch())
    for inputs in (padded((14, 3, 14, 9)), batch(), padded((2, 7), "left")):
        assert_as_stock(stock, model, inputs)
    assert_same(results(model, packed()), alone(stock, packed()), TOLERANCE)
    assert replays == ["forward", "backward"] * 4
    assert not adapted or report(model)["lora"].modules == (15 if kind == "text" else 13)


@pytest.mark.parametrize("precision", ["bf16", "autocast"])
def test_half_precision_at_a_models_head_size(precision):
    stock = tiny(linear_key_head_dim=128, linear_value_head_dim=128, linear_num_key_heads=1, linear_num_value_heads=2)
    stock, found = stock if precision == "autocast" else stock.to(BF16), []
    for model in (patch(copy.deepcopy(stock), strict=True), stock, copy.deepcopy(stock).float()):
        model.forward = torch.autocast(DEVICE, BF16, enabled=precision == "autocast" and len(found) < 2)(model.forward)
        found.append(results(model, padded((70, 5, 66), length=70)))
    assert_as_accurate_as_stock(*found)


@pytest.mark.parametrize("layout", ["dense", "right padded", "left padded"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_call_with_the_default_cache_is_fused_and_can_be_continued(layout, mode):
    stock, inputs, found = tiny(attention="sdpa"), batch(layout), []
    tokens, mask = inputs["input_ids"], inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
    for model in (patch(copy.deepcopy(stock), strict=True), stock):
        with mode():
            first = model(input_ids=tokens[:, :10], attention_mask=mask[:, :10])
        assert model is stock or report(model)["layer"].modules == 2
        name, cache = list(first.items())[1]
        states = {"conv": cache.layers[0].conv_states[0].clone(), "state": cache.layers[0].recurrent_states[0].clone()}
        if mode is torch.enable_grad:
            sum(x.square().sum() for x in (*states.values(), first.logits[mask[:, :10] == 1])).backward()
        with torch.no_grad():
            later = model(input_ids=tokens[:, 10:], attention_mask=mask, **{name: cache}).logits[mask[:, 10:] == 1]
        found.append(states | {"later": later} | gradients(model))
    assert_same(*found, TOLERANCE)


def test_a_shared_prefix_steps_aside_and_says_why():
    stock, inputs = tiny(), padded((14, 12))
    inputs["input_ids"][1, :9] = inputs["input_ids"][0, :9]
    assert_as_stock(stock, model := patch(copy.deepcopy(stock), strict=True), inputs)
    assert "cannot fork their state" in str(report(model)["shared_prefix"].notes)


def test_a_model_without_any_attention():
    stock = tiny(layer_types=["linear_attention"] * 2)
    assert_as_stock(stock, model := patch(copy.deepcopy(stock), strict=True), padded())
    assert report(model)["layer"].modules == 2 and report(model).computed_tokens == 28


@pytest.mark.parametrize("option", ["softplus", "attention", "rms_norm"])
def test_an_option_switches_its_part_off(option, launched):
    stock = tiny()
    assert_as_stock(stock, model := patch(copy.deepcopy(stock), strict=True, **{option: False}), padded())
    assert ("delta_scan" in launched, "softplus_gate_forward" in launched) == (
        option != "attention",
        option != "softplus",
    )
    assert ("gated_norm" in launched) == (option != "rms_norm") and report(model)["layer"].modules < 2


@pytest.mark.parametrize("changes", [{"linear_value_head_dim": 160}, {"hidden_act": "gelu"}], ids=["heads", "gelu"])
def test_a_config_beyond_the_kernels_is_no_error_under_strict(changes, backend):
    backend("auto" if ON_GPU else "interpret")
    stock = tiny(**changes)
    assert_same(results(model := patch(copy.deepcopy(stock), strict=True), packed()), alone(stock, packed()), TOLERANCE)
    assert report(model)["layer"].modules == 1


def test_documents_by_keyword_go_to_the_library_that_reads_them(monkeypatch, launched):
    model, inputs = patch(tiny(), strict=True), batch() | {"seq_idx": torch.ones_like(batch()["input_ids"])}
    monkeypatch.setitem(sys.modules, "causal_conv1d", sys)
    model(**inputs)
    assert "causal_conv" not in launched and "another library" in report(model)["delta_rule"].notes[0]
    model(**inputs | packed())
    assert "causal_conv" in launched and report(model)["layer"].modules == 2


def test_a_pinned_recurrence_is_used(launched):
    stock = tiny()
    ops.pin("gated_delta_rule", "torch")
    try:
        assert_as_stock(stock, patch(copy.deepcopy(stock)), padded())
    finally:
        ops.pin("gated_delta_rule", None)
    assert "causal_conv" in launched and "delta_scan" not in launched


def test_a_replaced_recurrence_is_kept_and_not_called_by_the_check(monkeypatch, caplog):
    """As flash-linear-attention's would, it fails on the CPU."""
    source = sys.modules[FAMILIES["qwen3_5"].cls("Model").__module__]
    foreign = functools.wraps(source.torch_chunk_gated_delta_rule, updated=())(lambda *_, **__: 1 / 0)
    monkeypatch.setattr(source, "torch_chunk_gated_delta_rule", foreign)
    monkeypatch.setattr(verification, "_verdicts", {})
    found = report(model := patch(tiny()))
    assert found["decay_gate"].modules and found["attention"].modules and "replaced" in found["delta_rule"].notes[0]
    with pytest.raises(ZeroDivisionError):
        model(**packed())
    assert "see each other" in caplog.text


@each_dense
def test_generation_and_on_in_stock_from_the_returned_cache(kind, replays, launched):
    stock, inputs = tiny(kind).eval(), prompts((8, 2))
    ours, theirs = assert_generates_as_stock(stock, patch(tiny(kind, "sdpa").eval()), inputs, max_new_tokens=6)
    assert replays == ["step"] * 5 and "delta_step" in launched
    mask = torch.cat([inputs["attention_mask"], torch.ones_like(ours.sequences[:, 8:])], 1)
    name = list(ours)[-1]
    further = [
        generate(stock, {"input_ids": each.sequences, "attention_mask": mask, name: each[name]}, **DETAILED)
        for each in (ours, theirs)
    ]
    assert_same(*(dict(enumerate(each.logits)) for each in further))


def test_the_cache_after_an_early_end_is_not_a_step_ahead(replays):
    stock, inputs = tiny().eval(), prompts((5,), 5)
    end = generate(stock, inputs)[0, 6].item()
    ours, theirs = (
        list(each.values())[-1].layers[0] for each in assert_generates_as_stock(stock, None, inputs, eos_token_id=end)
    )
    assert_same(*({"conv": each.conv_states[0], "state": each.recurrent_states[0]} for each in (ours, theirs)))


def test_rollouts_share_a_prefill_retire_rows_and_outgrow_the_cache(replays, monkeypatch):
    monkeypatch.setattr(decode_runner, "LEAST_STEPS_FOR_A_GRAPH", 0)
    monkeypatch.setattr(decode_runner, "FIRST_NEW_TOKENS", 3)
    monkeypatch.setattr(decode_runner, "_capacity", lambda tokens: tokens)
    stock = with_lora(tiny()).eval()
    options = {"do_sample": True, "num_return_sequences": 4, "eos_token_id": [*range(4, 20)], "max_new_tokens": 9}
    ours = generate(model := patch(copy.deepcopy(stock)), prompts((8, 1)), **options)
    assert torch.equal(ours, generate(stock, prompts((8, 1)), **options)) and replays
    assert report(model).computed_tokens < 2 * 8 + 8 * len(replays)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}])
def test_generation_in_transformers_loop(options):
    stock = tiny().eval()
    assert torch.equal(*(generate(model, **options) for model in (patch(tiny("text", "sdpa").eval()), stock)))


def test_an_image_keeps_the_fused_layer():
    stock = tiny("multimodal")
    inputs = test_families.with_images(stock, padded((14, 9)))
    assert_as_stock(stock, model := patch(copy.deepcopy(stock), strict=True), inputs)
    assert report(model)["layer"].modules == len(decoder_of(model).layers)


def test_a_cache_of_the_callers_own_is_filled():
    stock, tokens = tiny().eval(), batch()["input_ids"]
    caches = [DynamicCache(config=stock.config) for _ in range(2)]
    for model, cache in zip((patch(copy.deepcopy(stock)), stock), caches, strict=True):
        with torch.no_grad():
            for part in tokens.split([2, 1, 11], 1):
                model(part, None, None, cache)
    assert_same(*({"conv": x.layers[0].conv_states[0], "state": x.layers[0].recurrent_states[0]} for x in caches))
