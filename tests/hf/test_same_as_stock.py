import copy

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from liger_patch import AutoLigerModel, patch
from tests.hf.models import (
    WINDOWED,
    assert_as_accurate_as_stock,
    assert_as_stock,
    assert_same,
    batch,
    each_family,
    every_family,
    padded,
    results,
    tiny,
)
from tests.support import BF16, DEVICE, FP16, ON_GPU, exhaustive

KERNELS = {
    "rope": {"rope_rotate"},
    "rms_norm": {"rms_norm_forward", "rms_norm_backward", "column_sums"},
    "swiglu": {"glu_forward", "glu_backward"},
    "attention": {"attention_forward", "attention_dq", "attention_dkv"},
    "softmax": {"softmax_forward", "softmax_backward"},
    "cross_entropy": {"cross_entropy_forward", "cross_entropy_backward"},
    "fused_linear_cross_entropy": {"cross_entropy_forward", "scale_and_cast"},
}
OP_BY_OP = set().union(*(names for option, names in KERNELS.items() if option not in ("softmax", "cross_entropy")))
BY_DEFAULT = OP_BY_OP - KERNELS["rope"] | {"head_rope_forward", "head_rope_backward", "residual_add"}


@every_family
@pytest.mark.parametrize("layout", ["right padded", "packed", *exhaustive("dense", "left padded")])
def test_loss_logits_and_gradients(family, layout, launched):
    loaded = "eager" if "padded" in layout else "sdpa"  # the two differ on labelled padding that sees no key
    assert_as_stock(tiny(family), batch(layout), patch(tiny(family, loaded), strict=True))
    # Eager attention's rule for such padding is kept by its own code.
    keyless = layout == "left padded" or (layout == "right padded" and family in WINDOWED)
    assert set(launched) >= (OP_BY_OP - KERNELS["attention"] if keyless else BY_DEFAULT)


@pytest.mark.parametrize("option", KERNELS)
def test_each_option_alone(option, launched):
    assert_as_stock(tiny("gemma2"), **dict.fromkeys(KERNELS, False) | {option: True})
    assert set(launched) - {"attention_query_tiles", "attention_sum_groups"} == KERNELS[option]


@each_family
@pytest.mark.parametrize("precision", ["bf16", "fp16", "autocast"])
def test_half_precision(family, precision):
    stock, inputs = tiny(family), batch("left padded") if family in ("qwen2", "gemma") else padded()
    if precision != "autocast":
        stock.to(BF16 if precision == "bf16" else FP16)
    exact = results(copy.deepcopy(stock).float(), inputs)
    models = patch(copy.deepcopy(stock)), stock
    for model in models:
        model.forward = torch.autocast(DEVICE, BF16, enabled=precision == "autocast")(model.forward)
    assert_as_accurate_as_stock(*(results(model, inputs) for model in models), exact)


@pytest.mark.parametrize(
    ("activation", "fused"), [("gelu", True), ("gelu_new", True), ("swish", True), ("relu", False)]
)
def test_the_configs_activation_is_kept(activation, fused, launched):
    assert_as_stock(tiny(hidden_act=activation))
    assert ("glu_forward" in launched) == fused


def test_biases_and_scaled_rotary():
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0, "original_max_position_embeddings": 512}
    assert_as_stock(tiny(attention_bias=True, mlp_bias=True, rope_parameters=rope), strict=True)


@pytest.mark.parametrize("trained", ["lm_head", "embed_tokens", "norm", "k_proj", "v_proj", "layers.1.mlp.up_proj"])
def test_any_part_may_be_the_only_one_that_trains(trained):
    stock = tiny("qwen3")
    for name, parameter in stock.named_parameters():
        parameter.requires_grad_(trained in name)
    assert_as_stock(stock)


def test_backward_twice():
    model = patch(tiny("qwen3"))
    loss, parameters = model(**batch()).loss, list(model.parameters())
    assert all(map(torch.equal, *(torch.autograd.grad(loss, parameters, retain_graph=True) for _ in range(2))))


def test_a_base_model_and_a_classifier(launched):
    base, tokens = tiny(auto=AutoModel), batch()["input_ids"]
    torch.testing.assert_close(patch(copy.deepcopy(base))(tokens).last_hidden_state, base(tokens).last_hidden_state)
    assert "attention_forward" in launched
    assert_as_stock(tiny(auto=AutoModelForSequenceClassification), {"input_ids": tokens, "labels": tokens[:, 0] % 2})


@pytest.mark.parametrize("family", ["gemma2", *exhaustive("llama", "gemma3_text")])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("layout", ["dense", "left padded"])
def test_transformers_own_loop(family, cache, layout, launched):
    inputs = {name: value for name, value in batch(layout).items() if name in ("input_ids", "attention_mask")}
    options = {"max_new_tokens": 4, "cache_implementation": cache, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    ours, stock = (
        model.generate(**inputs, **options)
        for model in (patch(tiny(family, "sdpa"), fast_generate=False), tiny(family))
    )
    assert torch.equal(ours.sequences, stock.sequences)
    assert_same(*(dict(enumerate(output.logits)) for output in (ours, stock)))
    assert (launched.count("attention_forward"), launched.count("decode_partials")) == (2, 6)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_several_tokens_after_a_cache(family):
    tokens, model = batch()["input_ids"], patch(tiny(family))
    cache = model(tokens[:, :9], use_cache=True)[1]
    assert_same({0: model(tokens[:, 9:], past_key_values=cache).logits}, {0: tiny(family)(tokens).logits[:, 9:]})


@pytest.mark.skipif(ON_GPU, reason="downloads a model, and GPU machines are often offline")
@pytest.mark.exhaustive
def test_the_pretrained_smollm2(launched):
    name, options = "HuggingFaceTB/SmolLM2-135M-Instruct", {"dtype": torch.float32}
    texts = ["A kernel is fast when it moves each byte once.", "Gradients must match."]
    inputs = dict(AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt"))
    inputs |= {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100), "use_cache": False}
    stock = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager", **options)
    ours, expected = (results(m, inputs) for m in (AutoLigerModel.from_pretrained(name, strict=True, **options), stock))
    assert set(launched) >= BY_DEFAULT
    assert ours["loss"].item() == pytest.approx(expected["loss"].item(), rel=2e-5)
    # Stock's own fp32 sum over the vocabulary is the largest error here, so the judge has to take that in fp64.
    targets = inputs["labels"][:, 1:].flatten()
    exact = results(
        copy.deepcopy(stock).double(),
        inputs,
        lambda output: F.cross_entropy(output.logits[:, :-1].flatten(0, 1), targets),
    )
    for name, value in exact.items():
        assert (ours[name] - value).norm() <= 2 * (expected[name] - value).norm() + 1e-6 * value.norm(), name
