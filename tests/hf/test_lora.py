import copy

import peft
import pytest
import torch

from liger_patch import kernels, patch, report
from liger_patch.hf.read import adapters
from tests.hf.models import (
    assert_as_accurate_as_stock,
    assert_as_stock,
    assert_same,
    batch,
    each_family,
    padded,
    results,
    tiny,
    with_lora,
)
from tests.support import BF16, DEVICE, FP16, FP32, tensor


@each_family
@pytest.mark.parametrize("order", ["patched first", "wrapped first"])
def test_adapters_are_fused(family, order, fused):
    model = with_lora(patch(tiny(family))) if order == "patched first" else patch(with_lora(tiny(family)))
    assert_as_stock(with_lora(tiny(family)), padded(), model)
    assert fused == [28, 28] and report(model)["lora"].modules == 14


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ["o_proj"]},
        {"target_modules": ["up_proj", "down_proj"], "layers_to_transform": [0]},
        {"rank_pattern": {"k_proj": 1, "gate_proj": 7}, "alpha_pattern": {"v_proj": 1}, "use_rslora": True},
        {"bias": "all"},
        {"target_modules": ["k_proj", "lm_head"]},
    ],
    ids=str,
)
def test_settings(settings, fused):
    assert_as_stock(with_lora(tiny("qwen3", attention_bias=True), **settings))
    assert len(fused) == 2


@pytest.mark.parametrize("flipped", ["lora_A", "k_proj.lora_A", "lora_B", "base_layer", "norm"])
def test_any_mix_of_frozen_and_trained(flipped, fused):
    stock = with_lora(tiny("qwen3"))
    for name, parameter in stock.named_parameters():
        parameter.requires_grad ^= flipped in name
    assert_as_stock(stock)
    assert len(fused) == 2


def test_a_variant_runs_through_its_own_module(fused, caplog):
    settings = {"lora_bias": True}
    stock = with_lora(tiny(attention_bias=True, mlp_bias=True), **settings)
    assert_as_stock(stock, patched=with_lora(patch(tiny(attention_bias=True, mlp_bias=True)), **settings))
    assert not fused and "runs op by op" in caplog.text


@pytest.mark.parametrize("part", ["", ".base_layer", ".lora_A.default", ".lora_B.default", ".lora_dropout.default"])
def test_a_hook_in_an_adapter_is_honoured(part, fused):
    stock, patched = with_lora(tiny()), patch(with_lora(tiny()))
    for model in (stock, patched):
        module = model.get_decoder().layers[0].get_submodule(f"mlp.up_proj{part}")
        module.register_forward_hook(lambda module, args, output: output * 2)
    assert_as_stock(stock, patched=patched)
    assert len(fused) == 1


def test_adapters_that_are_switched_disabled_stacked_or_merged(fused):
    stock = with_lora(tiny())
    stock.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    patched = patch(copy.deepcopy(stock))
    changes = [
        (lambda model: model.set_adapter("other"), 2),
        (lambda model: model.base_model.set_adapter(["default", "other"]), 0),
        (lambda model: model.set_adapter("default"), 2),
        (lambda model: model.merge_adapter(), 2),
        (lambda model: model.base_model.disable_adapter_layers(), 0),  # PEFT unmerges at this call
        (lambda model: None, 2),
    ]
    for change, layers in changes:
        fused.clear()
        change(stock), change(patched)
        assert_same(*({0: model(**batch()).loss} for model in (patched, stock)))
        assert len(fused) == layers


def test_switched_off(fused):
    model = patch(with_lora(tiny()), lora=False)
    assert_as_stock(with_lora(tiny()), patched=model)
    assert not fused and not report(model)["lora"].modules and "lora=False" in report(model)["layer"].notes[0]


def test_a_release_of_peft_with_other_maths_is_not_fused(fused, monkeypatch, caplog):
    forward = peft.tuners.lora.Linear.forward
    monkeypatch.setattr(adapters, "_verdicts", {})
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", lambda self, x: forward(self, x) * 1.01)
    assert_as_stock(with_lora(tiny()))
    assert not fused and "differs from the formula" in caplog.text


@pytest.mark.parametrize(
    ("dtype", "autocast", "layers"),
    [(BF16, None, 2), (BF16, BF16, 2), (FP32, BF16, 2), (FP16, FP16, 2), (FP16, None, 0)],
)
def test_half_precision(dtype, autocast, layers, fused):
    stock = with_lora(tiny("qwen3").to(dtype))
    exact = results(copy.deepcopy(stock).float(), padded())
    models = patch(copy.deepcopy(stock)), stock
    for model in models:
        model.forward = torch.autocast(DEVICE, autocast, enabled=bool(autocast))(model.forward)
    found = [*(results(model, padded()) for model in models), exact]
    assert_as_accurate_as_stock(*({name: x for name, x in each.items() if x is not None} for each in found))
    assert len(fused) == layers


@pytest.mark.parametrize("checkpointing", [False, True])
def test_dropout_equals_stock_with_the_same_masks(checkpointing, fused, monkeypatch):
    stock = with_lora(tiny(), lora_dropout=0.25).train()
    model, masks, apply = patch(copy.deepcopy(stock)), {}, kernels.dropout.apply
    if checkpointing:
        model.gradient_checkpointing_enable()

    def noting(out, x, seed, stream, share, *rest):
        masks.setdefault(
            (int(seed), stream), apply(torch.empty_like(x), torch.ones_like(x), seed, stream, share, False)
        )
        return apply(out, x, seed, stream, share, *rest)

    monkeypatch.setattr(kernels.dropout, "apply", noting)
    ours = results(model, batch())
    dropouts = [module for module in stock.modules() if isinstance(module, torch.nn.Dropout)]
    for module, mask in zip(dropouts, masks.values(), strict=True):
        module.forward = lambda x, mask=mask: x * mask.view(x.shape)
    assert_same(ours, results(stock, batch()))
    assert len(fused) == 2


def test_dropout_follows_the_seed_and_the_mode():
    model = patch(with_lora(tiny(), lora_dropout=0.25), cuda_graphs=False).train()
    losses = [(torch.manual_seed(seed), model(**batch()).loss.item())[1] for seed in (0, 0, 1)]
    assert losses[0] == losses[1] != losses[2]
    assert_as_stock(with_lora(tiny()), patched=model.eval())


@pytest.mark.parametrize(("share", "width"), [(0.05, 512), (0.5, 511), (1.0, 8), (0.0, 8)])
def test_masks_are_independent_and_drop_their_share(share, width):
    ones = torch.ones(256, width, device=DEVICE)
    first, second = (
        kernels.dropout.apply(ones * torch.nan, ones, tensor([5]), stream, share, False) for stream in (0, 1)
    )
    noise = 4 * (share / ones.numel()) ** 0.5
    assert (first == 0).float().mean().item() == pytest.approx(share, abs=noise)
    for other in (second, first.roll(1, 0), *(first.roll(step, 1) for step in range(1, 8))):
        assert ((first == 0) & (other == 0)).float().mean().item() == pytest.approx(share**2, abs=noise)
    assert first.max().item() == pytest.approx(1 / (1 - share) if share < 1 else 0, rel=1e-4)
