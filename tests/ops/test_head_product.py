"""The linear cross-entropy whose softmax is in the head's product. Here a small head counts as large."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

from liger_patch import hardware, kernels, ops
from liger_patch.kernels.head_product import suits
from liger_patch.ops import _head_chunks as chunking
from liger_patch.ops.internal import with_token_scaling
from liger_patch.testing.accuracy import assert_matches
from tests.ops.test_losses import check_linear, labels_for, unfused
from tests.support import BF16, DEVICE, ON_GPU, exhaustive, randn, tensor


@pytest.fixture(autouse=True)
def small_heads(monkeypatch):
    if ON_GPU and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it is written for Hopper")
    monkeypatch.setattr(kernels.head_product, "suits", lambda *_: True)


def inputs(rows=37, classes=300, width=64, scale=1.0):
    hidden, weight = randn(rows, width, dtype=BF16), randn(classes, width, dtype=BF16, scale=scale * width**-0.5)
    return hidden, weight, None, labels_for(rows, classes=classes)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("shape", [(37, 300, 64), (300, 513, 128), *exhaustive(((2900, 131, 64),))])
def test_accuracy(shape, reduction, launched, nan_in_fresh_memory):
    check_linear(*inputs(*shape), reduction=reduction)
    assert "head_exponentials" in launched and ("cross_entropy_forward" in launched) == (reduction == "none")


@pytest.mark.parametrize("frozen", [0, 1])
def test_in_chunks_with_one_input_frozen(frozen, launched, monkeypatch):
    monkeypatch.setattr(chunking, "CHUNK_ROWS", 128)
    arguments = inputs(rows=400)
    arguments[frozen].requires_grad_(False)
    check_linear(*arguments)
    assert launched.count("head_label_logits") == 3


@pytest.mark.parametrize("rows", [37, 300], ids=["deferred", "in chunks"])
def test_fp32_weights_under_autocast_and_a_second_backward_pass(rows, launched, monkeypatch):
    monkeypatch.setattr(chunking, "CHUNK_ROWS", 64)
    hidden, weight, _, labels = inputs(rows)
    hidden, weight = (x.detach().float().requires_grad_() for x in (hidden, weight))
    with torch.autocast(DEVICE, BF16):
        loss = ops.linear_cross_entropy(hidden, weight, labels)
    (loss * -3).backward(retain_graph=True)
    loss.backward()
    exact = torch.autograd.grad(-2 * F.cross_entropy(hidden.double() @ weight.double().T, labels), (hidden, weight))
    assert "head_exponentials" in launched
    assert all((x.grad - y).norm() < 2**-8 * y.norm() for x, y in zip((hidden, weight), exact, strict=True))


def test_token_scaling(launched):
    hidden, weight, _, labels = inputs(scale=3)

    def scaled(op):
        return lambda h, w: with_token_scaling(functools.partial(op, h, w), labels, ignore_index=-100)

    def plain(h, w, labels, reduction, **_):
        return unfused(F.linear(h, w), labels, reduction)

    assert_matches(scaled(ops.linear_cross_entropy), scaled(plain), hidden, weight)
    assert "head_exponentials" in launched


def test_which_heads_it_takes(monkeypatch):
    weight, rows = torch.empty(1001, 128, dtype=BF16), 200_000
    monkeypatch.setattr(hardware, "pretended", hardware.Hardware("nvidia", 90))
    assert suits(weight, rows) and not suits(weight, rows // 2) and not suits(weight, rows * 11)
    misaligned = weight.flatten()[1:-127].view(1000, 128)
    for other in (weight.half(), weight[:, :64], weight[:, :96].contiguous(), misaligned):
        assert not suits(other, rows)
    monkeypatch.setattr(hardware, "pretended", hardware.Hardware("nvidia", 100))
    assert not suits(weight, rows)


@pytest.mark.parametrize("scale", [6, 12, 60, 3000])
def test_logits_far_above_the_labels(scale):
    check_linear(*inputs(scale=scale))


@pytest.mark.parametrize("gap", [34.0, 36.0, 88.0, 500.0])
def test_a_huge_loss_under_a_tiny_gradient(gap):
    hidden, weight = (torch.zeros_like(x, requires_grad=True) for x in inputs(rows=2)[:2])
    hidden.data[0, 0], hidden.data[1, 1], weight.data[299, 0] = 1, 1, gap
    loss = ops.linear_cross_entropy(hidden, weight, tensor([5, 7]), reduction="sum")
    (loss * 2.0**-40).backward()
    assert loss.item() == pytest.approx(gap + math.log(300), rel=1e-6)
    found = torch.stack([weight.grad[5, 0], weight.grad[299, 0], weight.grad[7, 1], hidden.grad[0, 0]]) * 2.0**40
    assert found.tolist() == pytest.approx([-1, 1, 1 / 300 - 1, gap], rel=1e-2)


def test_a_sure_prediction_keeps_its_small_gradient():
    hidden, weight = (torch.zeros_like(x, requires_grad=True) for x in inputs(rows=1)[:2])
    hidden.data[0, 0], weight.data[5, 0] = 1, 30
    ops.linear_cross_entropy(hidden, weight, tensor([5])).backward()
    assert weight.grad[4:6, 0].tolist() == pytest.approx([math.exp(-30), -299 * math.exp(-30)], rel=1e-2, abs=0)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_row_that_is_not_finite_shows_in_the_loss_and_spares_the_others(value):
    hidden, weight, _, labels = inputs()
    hidden.data[3], labels[3] = value, 1
    loss = ops.linear_cross_entropy(hidden, weight, labels)
    loss.backward()
    assert loss.isnan() and hidden.grad.isfinite().all(1).tolist() == [row != 3 for row in range(37)]


@pytest.mark.parametrize("option", [{"softcap": 2.0}, {"label_smoothing": 0.1}, {"z_loss": 0.01}, {}])
def test_other_settings_take_the_plain_product(option, launched):
    hidden, weight, _, labels = inputs()
    check_linear(hidden, weight, None if option else randn(300, dtype=BF16), labels, **option)
    assert "head_exponentials" not in launched


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [2, 30])
def test_a_real_vocabulary(scale, launched):
    check_linear(*inputs(2500, 151936, 1024, scale))
    assert "head_exponentials" in launched
