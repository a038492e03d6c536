"""DoRA, and PEFT outside the layers' linears: each keeps the fused layer and loss, padding-free and our loop."""

import copy

import pytest
import torch

from liger_patch import kernels, patch, report
from tests.hf.models import assert_as_stock, assert_same, batch, padded, results, tiny, with_lora
from tests.hf.test_generation import assert_generates_as_stock

SETTINGS = {
    "dora": {"use_dora": True},
    "a saved head": {"modules_to_save": ["lm_head", "embed_tokens"]},
    "saved within": {"target_modules": ["q_proj"], "modules_to_save": ["input_layernorm", "norm", "up_proj"]},
    "lora on the head": {"target_modules": ["v_proj", "lm_head", "embed_tokens"]},
    "trainable tokens": {"trainable_token_indices": [3, 20, 41]},
}
each_setting = pytest.mark.parametrize("setting", SETTINGS)
pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")


def adapted(setting, prepare=lambda model: model):
    model = with_lora(prepare(tiny("qwen2", tie_word_embeddings=setting == "trainable tokens")), **SETTINGS[setting])
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape).to(parameter) * parameter.requires_grad
    return model


@each_setting
@pytest.mark.parametrize("patch_first", [False, True])
def test_training(setting, patch_first, fused, launched, caplog):
    stock = adapted(setting).train()
    model = adapted(setting, patch).train() if patch_first else patch(copy.deepcopy(stock), strict=True)
    assert_as_stock(stock, padded(), model)
    assert fused == [28, 28] and "cross_entropy_backward" not in launched and "liger_patch:" not in caplog.text
    assert report(model)["loss"].op == "linear_cross_entropy"


@each_setting
def test_with_the_adapter_on_and_off(setting, replays):
    stock = adapted(setting).eval()
    model = patch(copy.deepcopy(stock))
    assert_generates_as_stock(stock, model, max_new_tokens=2)
    assert bool(replays) == (setting != "trainable tokens")
    with stock.disable_adapter(), model.disable_adapter(), torch.no_grad():
        assert_generates_as_stock(stock, model, max_new_tokens=2)
        assert report(model)["generate"].notes == ("in our loop",)
        assert_same(*({"loss": each(**batch()).loss} for each in (model, stock)))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("targets", ["all-linear", ["down_proj"]], ids=str)
def test_doras_dropout_with_the_same_masks(targets, checkpointing, monkeypatch):
    stock = with_lora(tiny(num_hidden_layers=1), use_dora=True, lora_dropout=0.3, target_modules=targets).train()
    model, masks, apply = patch(copy.deepcopy(stock), strict=True), {}, kernels.dropout.apply
    if checkpointing:
        model.gradient_checkpointing_enable()

    def noting(out, x, seed, stream, share, *rest):
        masks.setdefault(stream, apply(torch.empty_like(x), torch.ones_like(x), seed, stream, share, False))
        return apply(out, x, seed, stream, share, *rest)

    monkeypatch.setattr(kernels.dropout, "apply", noting)
    ours = results(model, batch())
    dropouts = [each for each in stock.modules() if isinstance(each, torch.nn.Dropout)]
    for module, mask in zip(dropouts, masks.values(), strict=True):
        module.forward = lambda x, mask=mask: x * mask.view(x.shape)
    assert_same(ours, results(stock, batch()))
