"""The vision towers. `test_families.py` has them inside whole models, on one size of image."""

import copy
import pickle
import sys

import peft
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import liger_patch
from convergence import models
from liger_patch import ops, patch, report, unpatch
from liger_patch.hf.compat.classes import is_attached
from liger_patch.hf.options import TOWER_PARTS
from liger_patch.hf.towers import TOWERS, find_towers
from liger_patch.testing.accuracy import assert_matches
from tests.hf.models import assert_as_accurate_as_stock, assert_as_stock, assert_same, gradients, padded
from tests.hf.test_families import SIZES, with_images
from tests.support import BF16, DEVICE, ON_GPU, randn, tensor

FAMILIES = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma3"]
each_kind = pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
GRIDS = [[1, 4, 6], [3, 2, 4], [1, 2, 2], [1, 6, 10]]  # the second is a video, and the last crosses a tile
KERNELS = {"tower_rope": "rope_rotate", "tower_attn": "attention_forward", "layer_norm": "layer_norm_forward"}


def tiny(family, attention="eager", **changes):
    """With two layers in its tower. SigLIP's heads have their real size, 72."""
    config = models.config_for(family, SIZES)
    own = {"num_hidden_layers": 2, "hidden_size": 144} if family == "gemma3" else {"depth": 2}
    config.vision_config.update(own | changes)
    torch.manual_seed(0)
    model = models.build(config, attention)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 or "mm_input_projection" in name:
            parameter.data += 0.3 * torch.randn_like(parameter)
        elif "visual" in name:  # so that attention is far from uniform
            parameter.data.normal_(0, parameter[0].numel() ** -0.5)
    return model.to(DEVICE).train()


def tower_of(model):
    return next(each for name, each in model.named_modules() if name.endswith(("visual", "vision_tower")))


def pictures(model, grids=GRIDS):
    torch.manual_seed(2)
    if model.config.model_type == "gemma3":
        return (randn(3, 3, 8, 8, grad=False),)
    return randn(sum(t * h * w for t, h, w in grids), 24, grad=False), tensor(grids)


def results(model, grids=GRIDS, **keywords):
    """The tower's outputs, and each gradient or None."""
    (tower := tower_of(model)).zero_grad()
    outputs = tree_leaves(tower(*pictures(model, grids), **keywords))
    if outputs[0].requires_grad:
        sum(each.sin().mean() for each in outputs).backward()
    found = {f"output {index}": each.detach() for index, each in enumerate(outputs)} | gradients(tower)
    return {name: each for name, each in found.items() if "k_proj.bias" not in name}  # zero but for rounding


def test_every_row_is_tested():
    assert {find_towers(tiny(family))[1] for family in FAMILIES} == set(TOWERS)


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients_on_the_kernels(family, launched, caplog):
    model = patch(tiny(family, "sdpa"), strict=True)
    assert_same(results(model), results(tiny(family)))
    assert launched.count("attention_forward") == launched.count("attention_dkv") == 2  # one a layer, for all images
    assert launched.count("rope_rotate") == (0 if family == "gemma3" else 4)
    norms = sum(isinstance(each, nn.LayerNorm) for each in tower_of(model).modules())
    assert launched.count("layer_norm_forward") == launched.count("layer_norm_backward") == norms
    found = {entry.part: entry for entry in report(model).entries if entry.part in TOWER_PARTS}
    assert (found["tower_attn"].implementation, found["tower_attn"].modules) == ("triton", 2)
    assert ("layer_norm" in found, "patch_embed" in found) == (family != "qwen2_5_vl", family != "gemma3")
    assert all(entry.modules and not entry.notes for entry in found.values()) and "liger_patch:" not in caplog.text


@each_kind
@pytest.mark.parametrize("precision", ["bf16", "autocast"])
def test_half_precision(family, precision):
    stock, found = tiny(family) if precision == "autocast" else tiny(family).to(BF16), []
    for model in (patch(copy.deepcopy(stock)), stock, copy.deepcopy(stock).float()):
        tower = tower_of(model)
        tower.forward = torch.autocast(DEVICE, BF16, enabled=precision == "autocast" and len(found) < 2)(tower.forward)
        each = results(model)
        found.append({"loss": torch.zeros(()), "logits": each.pop("output 0")} | each)
    assert_as_accurate_as_stock(*found)


def test_siglips_heads_over_several_tiles_in_bf16():
    def exact(q, k, v):
        return torch.softmax(q @ k.mT * 72**-0.5, -1) @ v

    heads = [randn(2, 196, 2, 72, dtype=BF16, grad=False).transpose(1, 2).requires_grad_() for _ in range(3)]
    assert_matches(lambda *x: ops.attention(*x, causal=False), exact, *heads)


@each_kind
@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_in_the_tower_under_checkpointing(family, reentrant, launched):
    targets = ["qkv", "proj", "linear_fc1"] if family == "qwen3_vl" else ["q_proj", "fc1"]  # `proj` is the Conv3d too
    stock = peft.get_peft_model(tiny(family), peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    model = patch(copy.deepcopy(stock), strict=True)
    for each in (stock, model):
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(results(model), results(stock))
    assert launched.count("attention_forward") == 4 and launched.count("attention_dkv") == 2


def test_the_copy_of_a_tower_that_peft_trains(launched):
    stock = peft.get_peft_model(
        tiny("qwen3_vl"), peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["visual"])
    )
    assert_as_stock(stock, with_images(stock, padded((14, 9))), strict=True)
    assert "layer_norm_backward" in launched


def test_the_patch_embedding_is_a_linear_and_keeps_its_hooks(monkeypatch):
    stock = tiny("qwen3_vl")
    model = patch(copy.deepcopy(stock))
    for each in (stock, model):
        tower_of(each).patch_embed.proj.register_forward_hook(lambda module, inputs, output: 2 * output)
    expected = results(stock)
    monkeypatch.delattr(torch.nn.functional, "conv3d")
    assert_same(results(model), expected)


def test_no_layer_waits_for_the_device_and_repeated_sizes_are_laid_out_once(monkeypatch):
    model, calls = patch(tiny("qwen3_vl", "sdpa")), []
    tower, inputs = tower_of(model), pictures(model)
    tower(*inputs)
    tower.blocks[0].register_forward_pre_hook(lambda *_: calls.append("first layer"))
    for owner, name in ((torch.Tensor, "tolist"), (torch.Tensor, "item"), (torch, "meshgrid"), (torch, "floor")):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x, f=function, n=name, **y: (calls.append(n), f(*x, **y))[1])
    tower(*inputs)
    assert calls == ["tolist", "tolist", "first layer"]


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
def test_a_layout_serves_only_the_call_that_it_fits(family):
    stock, grids = tiny(family), [[1, 2, 6]]
    model = patch(copy.deepcopy(stock))
    with torch.inference_mode():
        results(model, grids)
    own = [{"position_ids": tensor([[index * step % 5, 1] for index in range(12)])} for step in (1, 2)]
    for sizes, keywords in ((grids, {}), (grids, own[0]), (grids, own[1]), (grids, {}), ([[1, 6, 2]], {})):
        assert_same(results(model, sizes, **keywords), results(stock, sizes, **keywords))


def frozen(family):
    model = tiny(family)
    tower_of(model).requires_grad_(False)
    model.gradient_checkpointing_enable()
    return model


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_vl", "gemma3"])
def test_a_frozen_tower_has_no_backward_pass(family, launched):
    stock = frozen(family)
    model = patch(frozen(family), strict=True)
    assert_as_stock(stock, with_images(stock, padded((14, 9))), model)
    assert "layer_norm_forward" in launched and "layer_norm_backward" not in launched
    ours, theirs = (tree_leaves(tower_of(each)(*pictures(each)))[0] for each in (model, stock))
    assert (ours.requires_grad, ours.is_leaf) == (theirs.requires_grad, theirs.is_leaf)


@pytest.mark.parametrize("reader", ["pixels", "hook", "hidden states", "one bias", "plain tensor"])
def test_a_gradient_that_someone_reads_still_flows_through_a_frozen_tower(reader):
    def gradient(model):
        tower, (pixels,), kept = tower_of(model), pictures(model), []
        linear = tower.encoder.layers[0].mlp.fc1
        if reader == "hook":
            tower.embeddings.register_forward_hook(lambda module, inputs, output: kept.append(output))
        elif reader == "plain tensor":
            linear.bias = linear._parameters.pop("bias").detach().requires_grad_()
        if reader in ("pixels", "one bias", "plain tensor"):
            kept.append((pixels if reader == "pixels" else linear.bias).requires_grad_())
        output = tower(pixels, output_hidden_states=reader == "hidden states")
        return {reader: torch.autograd.grad(output[0].sin().sum(), kept or output.hidden_states[0])[0]}

    assert_same(gradient(patch(frozen("gemma3"))), gradient(frozen("gemma3")))


@each_kind
def test_copies_run_on_the_kernels_and_unpatch_gives_stock_back(family, launched):
    stock, model = tiny(family), patch(tiny(family))
    expected, ours = results(stock, GRIDS[:2]), results(model, GRIDS[:2])
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        launched.clear()
        assert_same(results(twin, GRIDS[:2]), ours, tolerance=1e-6 * ON_GPU)
        assert {"attention_forward", "layer_norm_forward"} <= set(launched)
    assert model.state_dict().keys() == stock.state_dict().keys() and not any(map(is_attached, stock.modules()))
    launched.clear()
    assert_same(results(unpatch(model), GRIDS[:2]), expected, tolerance=1e-6 * ON_GPU)
    assert not launched and not any(map(is_attached, model.modules()))


@pytest.mark.parametrize(
    ("option", "part"), [("rope", "tower_rope"), ("attention", "tower_attn"), ("layer_norm", "layer_norm")]
)
def test_each_option_switches_its_part_off(option, part, launched):
    liger_patch.apply_liger_kernel_to_qwen2_vl(model=(model := tiny("qwen2_vl")), **{option: False})
    assert_same(results(model, GRIDS[:2]), results(tiny("qwen2_vl"), GRIDS[:2]))
    assert {name for name, kernel in KERNELS.items() if kernel not in launched} == {part}
    assert report(model)[part].notes == ("switched off",)


@pytest.mark.parametrize(
    ("why", "changes", "keywords"),
    [
        ("attention weights", {}, {"output_attentions": True}),
        ("dropout", {"attention_dropout": 0.5}, {}),
        ("given a mask", {}, {"attention_mask": tensor([[[[0.0, -9.0, 1.0, 0.0]]]])}),
    ],
)
def test_what_the_kernel_cannot_do_runs_on_stocks_attention(why, changes, keywords, launched):
    model = patch(tiny("gemma3", **changes))
    assert_same(results(model, **keywords), results(tiny("gemma3", **changes), **keywords))
    assert "attention_forward" not in launched and why in report(model)["tower_attn"].notes[0]


def test_without_triton_each_image_keeps_its_own_call(backend):
    backend("torch")
    model = patch(tiny("qwen3_vl", "sdpa"), strict=True)
    assert "does not run on Triton" in report(model)["tower_attn"].notes[0]
    assert_same(results(model), results(tiny("qwen3_vl")))


def test_a_release_that_changes_the_maths_fails_the_check(monkeypatch, launched):
    source = sys.modules[type(tiny("qwen3_vl")).__module__]
    changed = eval("lambda q, k, cos, sin: (q * cos[:, None], k)", vars(source))  # as if written there
    monkeypatch.setattr(source, "apply_rotary_pos_emb_vision", changed)
    model = patch(tiny("qwen3_vl"))
    assert "differs from the stock" in report(model)["tower_rope"].notes[0]
    assert_same(results(model, GRIDS[:2]), results(tiny("qwen3_vl"), GRIDS[:2]))
    assert "attention_forward" in launched and "rope_rotate" not in launched


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_users_own_attention_function_is_called(when, monkeypatch, launched):
    model = patch(tiny("qwen3_vl"))
    source = sys.modules[type(model).__module__]
    monkeypatch.setattr(source, "eager_attention_forward", lambda module, q, k, v, **_: (v.transpose(1, 2), None))
    model = patch(model) if when == "before" else model
    assert_same(results(model, GRIDS[:2]), results(tiny("qwen3_vl"), GRIDS[:2]))
    assert "attention_forward" not in launched and not report(model)["tower_attn"].modules


def test_a_norm_with_a_forward_of_its_own_is_left_alone():
    model = tiny("qwen3_vl")
    tower_of(model).blocks[0].norm1.forward = torch.tanh
    assert report(patch(model))["layer_norm"].notes == ("1 left alone, as its forward was replaced on the instance",)
    assert report(patch(model, strict=True))["layer_norm"].modules  # 0.4.0 took it, and so it must not raise


def test_a_wrapped_layer_gets_no_keyword_of_ours():
    class Scaled(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, hidden_states, attention_mask):
            return 1.1 * self.layer(hidden_states, attention_mask)

    stock = tiny("gemma3")
    layers = next(each for name, each in tower_of(stock).named_modules() if name.endswith("encoder.layers"))
    layers[0] = Scaled(layers[0])
    assert_same(results(model := patch(copy.deepcopy(stock), strict=True)), results(stock))
    assert "has been replaced" in report(model)["tower_attn"].notes[0]


def test_the_keywords_of_a_packed_text_do_not_reach_its_attention(launched):
    of_text = {"cu_seq_lens_q": tensor([0, 3]), "cu_seq_lens_k": tensor([0, 3]), "max_length_q": 3, "max_length_k": 3}
    assert_same(results(patch(tiny("qwen3_vl", "sdpa")), **of_text), results(tiny("qwen3_vl")))
    assert "attention_dkv" in launched


@each_kind
def test_torch_func_gets_stocks_code(family):
    def gradient(model):
        pixels, *rest = pictures(model)
        return {0: torch.func.grad(lambda x: tower_of(model)(x, *rest)[0].sin().sum())(pixels)}

    assert_same(gradient(patch(tiny(family))), gradient(tiny(family)))


@each_kind
def test_a_compiled_tower(family, backend):
    backend("triton" if ON_GPU else "torch")
    model = patch(tiny(family, "sdpa"))
    tower_of(model).compile(backend="eager", fullgraph=family == "gemma3")
    assert_same(results(model), results(tiny(family)))
    assert "compiled" in report(model)["tower_attn"].notes[0]
