"""The families beyond the six dense ones, which the other files go through."""

import copy
import inspect
import pickle
from unittest import mock

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification
from transformers.integrations import moe

import liger_patch
from convergence import models
from liger_patch import AutoLigerModel, patch, report, unpatch
from liger_patch.hf.compat.classes import is_attached, role_of
from liger_patch.hf.families import FAMILIES, decoder_of
from tests.hf.models import (
    DENSE,
    assert_as_accurate_as_stock,
    assert_as_stock,
    assert_same,
    batch,
    padded,
    results,
    with_lora,
)
from tests.support import BF16, DEVICE, ON_GPU, tensor

OTHERS = [name for name in FAMILIES if name not in DENSE]
each_other_family = pytest.mark.parametrize("family", OTHERS)
SIZES = models.Sizes(vocabulary=64, hidden=32, heads=2, head_size=16, window=5)


def tiny(family, attention="eager", sizes=SIZES, **changes):
    torch.manual_seed(0)
    attention = "eager" if family == "gpt_oss" else attention  # SDPA has no sinks
    model = models.build(models.config_for(family, sizes, **changes), attention)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 or "mm_input_projection" in name:
            parameter.data += 0.3 * torch.randn_like(parameter)
    for module in model.modules():
        if hasattr(module, "limit"):
            module.limit = 1.0  # so that GPT-OSS's clamp bites
    return model.to(DEVICE).eval()


def with_images(model, inputs):
    return models.with_images(model.config, inputs, torch.Generator().manual_seed(0))


@pytest.fixture
def wiring(backend):
    """For tests of what is called with what. The interpreter is slow, and other tests hold it to the references."""
    backend("triton" if ON_GPU else "torch")


def tolerance_for(family):
    """A decay's gradient is a sum that nearly cancels, and Gemma 4 does not scale its scores. Both magnify rounding."""
    return 2e-4 if FAMILIES[family].cls("GatedDeltaNet") or family.startswith("gemma4") else 2e-5


def kernels_of(family):
    row = FAMILIES[family].of(models.config_for(family, SIZES))
    names = {"rms_norm_backward", "attention_dkv", "cross_entropy_forward", "scale_and_cast"}
    names |= {"rope_rotate"} if isinstance(row.steps, str) else {"head_rope_backward", "residual_add"}
    routed = row.cls("TopKRouter") and family != "gemma4"
    names |= {"experts_route_backward", "experts_outer"} if routed else {"glu_backward"}
    return names | ({"gated_norm", "causal_conv_spread", "delta_gradients"} if row.cls("GatedDeltaNet") else set())


@each_other_family
def test_loss_logits_and_gradients_on_the_kernels(family, launched, caplog):
    stock = tiny(family)
    model, inputs = patch(tiny(family, "sdpa"), strict=True), with_images(stock, padded((14, 9)))
    assert_as_stock(stock, inputs, model, tolerance=tolerance_for(family))
    assert set(launched) >= kernels_of(family) and "liger_patch:" not in caplog.text
    assert "cross_entropy_backward" not in launched  # so the loss needed no logits


@each_other_family
def test_other_layouts_and_life_after_patching(family, wiring):
    stock = tiny(family)
    model = pickle.loads(pickle.dumps(patch(copy.deepcopy(stock), strict=True)))
    packed = [] if FAMILIES[family].cls("GatedDeltaNet") else [batch("packed")]  # stock's documents leak there
    for inputs in (batch(), *packed, batch("right padded"), with_images(stock, batch("left padded"))):
        text = inputs["input_ids"].masked_fill(inputs["input_ids"] == models.IMAGE_TOKEN, 4)
        assert_as_stock(
            stock,
            inputs if "pixel_values" in inputs else inputs | {"input_ids": text},
            model,
            tolerance=tolerance_for(family),
        )
    assert not any(map(is_attached, unpatch(model).modules()))


@each_other_family
def test_generation(family, wiring):
    stock, model = tiny(family), patch(tiny(family, "sdpa"))
    inputs = with_images(stock, {k: v for k, v in padded((9, 7), "left", 9).items() if k[0] in "ia"})
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    for each in (stock, model):
        each.config.get_text_config().output_router_logits = False
    ours, theirs = (each.generate(**inputs, **options) for each in (model, stock))
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_same(*(dict(enumerate(output.logits)) for output in (ours, theirs)))


@pytest.mark.parametrize("family", ["gemma3", "llama4", "qwen2_vl", "gpt_oss"])
def test_generation_on_a_static_cache(family, wiring):
    if family == "llama4" and transformers.__version__.startswith("5.17"):
        pytest.skip("the stock model raises")
    stock = tiny(family, output_router_logits=False)
    inputs = with_images(stock, {"input_ids": batch()["input_ids"][:, :8]})
    options = {"max_new_tokens": 4, "cache_implementation": "static", "disable_compile": True, "do_sample": False}
    ours = patch(tiny(family, "sdpa", output_router_logits=False)).generate(**inputs, **options)
    assert torch.equal(ours, stock.generate(**inputs, **options))


@pytest.mark.parametrize("family", ["llama4", "qwen3_next", "gpt_oss", "granite", "olmo2", "gemma4"])
@pytest.mark.parametrize("precision", ["bf16", "autocast"])
def test_half_precision(family, precision, wiring):
    # Every token takes every expert, since rounding would otherwise change the choice.
    stock = tiny(family, **{"num_experts_per_tok": 2 if family == "llama4" else 4})
    if family == "gpt_oss":  # autocast leaves its grouped products in fp32, which is no yardstick for bf16
        stock.config._experts_implementation = "eager"
    stock, inputs = stock if precision == "autocast" else stock.to(BF16), padded()
    inputs["input_ids"].masked_fill_(inputs["input_ids"] == models.IMAGE_TOKEN, 4)
    found = []
    for model in (patch(copy.deepcopy(stock)), stock, copy.deepcopy(stock).float()):
        model.forward = torch.autocast(DEVICE, BF16, enabled=precision == "autocast" and len(found) < 2)(model.forward)
        found.append({name: x for name, x in results(model, inputs).items() if x is not None})
    assert_as_accurate_as_stock(*found)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5", "qwen2_5_vl", "phi3"])
def test_lora_and_checkpointing(family, wiring):
    targets = {"target_parameters": ["mlp.experts.gate_up_proj"], "target_modules": ["q_proj"]}
    stock = with_lora(tiny(family), **targets if family == "qwen3_moe" else {}).train()
    stock.gradient_checkpointing_enable()
    assert_as_stock(stock, with_images(stock, padded((14, 9))), strict=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_the_released_sizes_pass_the_check_through_the_one_liner(family):
    """Each config's defaults are those of a large model, here without storage."""
    row = FAMILIES[family]
    missing = {"head_dim": 128} if family == "ministral" else {}
    config = AutoConfig.for_model(row.text_type if family == "gemma3n" else family, **missing)
    with torch.device("meta"):
        model = models.build(config, None)
    getattr(liger_patch, f"apply_liger_kernel_to_{family}")(model=model, strict=True)
    assert all(report(model)[part].modules for part in ("rope", "attention", "rms_norm", "loss"))
    assert ("with heads over 256 run on torch" in str(report(model))) == family.startswith("gemma4")


@pytest.mark.parametrize("family", ["gemma3", "paligemma", "llama4"])
def test_the_process_wide_form_and_the_auto_class_reach_the_language_model(family, process_wide, tmp_path):
    one_liner, before = getattr(liger_patch, f"apply_liger_kernel_to_{family}"), tiny(family)
    one_liner(layer_norm=False), liger_patch.apply_liger_kernel_to_gemma3_text()
    for model in (before, tiny(family)):
        assert is_attached(decoder_of(model)) and report(model)["loss"].op == "linear_cross_entropy"
        in_tower = {role_of(module) for name, module in model.named_modules() if "vision" in name}
        assert in_tower == ({None} if family == "llama4" else {None, "tower", "tower_attention"})
    unpatch()
    assert not any(map(is_attached, (*before.modules(), *tiny(family).modules())))
    before.save_pretrained(tmp_path)
    assert is_attached(decoder_of(AutoLigerModel.from_pretrained(tmp_path)))


def test_layer_norm_stands_where_liger_kernel_has_it():
    for family, place in (("mllama", 3), ("gemma3", 3), ("qwen2_vl", 4), ("llama4", 6)):
        names = inspect.signature(getattr(liger_patch, f"apply_liger_kernel_to_{family}")).parameters
        assert list(names)[place] == "layer_norm"


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next", "gpt_oss", "mistral", "gemma3"])
def test_a_base_model_and_a_reward_head(family, wiring):
    config, inputs = models.config_for(family, SIZES), padded()
    inputs["input_ids"].masked_fill_(inputs["input_ids"] == models.IMAGE_TOKEN, 4)
    config.num_labels = 1
    base, rater = (
        auto.from_config(config, attn_implementation="eager").to(DEVICE)
        for auto in (AutoModel, AutoModelForSequenceClassification)
    )
    assert_as_stock(rater, inputs | {"labels": tensor([0.5, -1, 2])}, strict=True)
    del inputs["labels"]
    real, patched = inputs["attention_mask"] == 1, patch(copy.deepcopy(base), strict=True)
    assert_same(*({0: model(**inputs).last_hidden_state[real]} for model in (patched, base)))
    assert report(patched)["attention"].modules


def test_experts_see_no_padding_and_the_routers_logits_come_back_whole(fused):
    patched = patch(tiny("mixtral"))
    ours, stock = (model(**padded()) for model in (patched, tiny("mixtral")))
    real = padded()["attention_mask"].flatten() == 1
    assert_same(*({"aux": each.aux_loss, "logits": each.router_logits[1][real]} for each in (ours, stock)))
    assert fused == [28, 28]


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "mine"])
def test_only_a_users_own_implementation_of_the_experts_is_kept(implementation, launched, monkeypatch):
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "mine", lambda experts, x, *_: x)
    stock = tiny("qwen3_moe", num_hidden_layers=1)
    stock.config._experts_implementation = implementation
    model = patch(copy.deepcopy(stock))
    assert_as_stock(stock, patched=model)
    assert ("experts_mix" in launched) == bool(report(model)["experts"].modules) == (implementation != "mine")


@pytest.mark.parametrize("family", ["mixtral", "qwen3_next", "gemma3"])
def test_compiled(family, wiring):
    stock, inputs = tiny(family, output_router_logits=False), batch()
    inputs["input_ids"] = inputs["input_ids"].masked_fill(inputs["input_ids"] == models.IMAGE_TOKEN, 4)
    model = patch(copy.deepcopy(stock))
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="eager")
    assert_as_stock(stock, inputs, model)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "gpt_oss", "llama4"])
@pytest.mark.parametrize("lengths", [True, False])
def test_documents_packed_for_flash_attention_stay_apart_or_go_to_it(family, lengths, wiring, monkeypatch):
    if not lengths and "vl" in family:
        pytest.skip("flash attention is not given these positions either")
    model, tokens = patch(tiny(family)), batch()["input_ids"][:1].clamp(min=4)
    loader = "transformers.modeling_flash_attention_utils.lazy_import_flash_attention"
    monkeypatch.setattr(loader, mock.Mock(side_effect=InterruptedError))
    model.config.get_text_config()._attn_implementation_internal = "flash_attention_2"
    packing = {"position_ids": torch.arange(14, device=DEVICE)[None] % 7}
    packing |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), tensor([0, 7, 14], torch.int32)) if lengths else {}
    try:
        seconds = [model(x, **packing).logits[:, 7:] for x in (tokens, torch.cat([tokens[:, 7:]] * 2, 1))]
    except (InterruptedError, ValueError) as error:  # flash attention itself cannot take Llama 4's chunks
        assert isinstance(error, InterruptedError) or "cannot handle chunked" in str(error)
    else:
        assert_same(*({0: each} for each in seconds))


@pytest.mark.parametrize("keys", [4, 14])
def test_a_mask_of_the_wrong_width_raises_as_in_stock(keys, wiring):
    model, tokens = patch(tiny("mistral")), batch()["input_ids"]
    cache = model(tokens[:, :10], use_cache=True)[1]
    mask = torch.full((1, 1, 4, keys), -torch.inf, device=DEVICE).triu(keys - 3)
    with pytest.raises(RuntimeError, match="must match the size"):
        model(tokens[:, 10:], mask, None, cache)


def test_a_bidirectional_model_keeps_the_other_parts(wiring):
    model = patch(tiny("gemma3_text", use_bidirectional_attention=True))
    assert_as_stock(tiny("gemma3_text", use_bidirectional_attention=True), patched=model)
    assert all(report(model)[part].modules for part in ("rope", "rms_norm", "mlp", "loss"))


def test_attentions_with_cross_attention(wiring):
    stock = tiny("mllama")
    outputs = [each(**with_images(stock, batch()), output_attentions=True) for each in (patch(tiny("mllama")), stock)]
    assert_same(*(dict(enumerate(output.attentions)) for output in outputs))
