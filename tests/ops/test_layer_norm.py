from functools import partial

import pytest
import torch
import torch.nn.functional as F

from liger_patch import ops, reference
from liger_patch.testing.accuracy import assert_matches
from tests.support import BF16, DEVICE, FP32, each_dtype, each_layout, laid_out, randn


def check(x, weight, bias):
    assert_matches(ops.layer_norm, partial(reference.layer_norm, eps=1e-5), x, weight, bias)


def torchs(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


@each_dtype
@pytest.mark.parametrize("shape", [(3, 700, 64), (9, 1152), (5, 37)])
def test_values_and_gradients_are_torchs(shape, dtype, launched):
    assert_matches(ops.layer_norm, torchs, *(randn(*each, dtype=dtype) for each in (shape, shape[-1:], shape[-1:])))
    assert launched == ["layer_norm_forward", "layer_norm_backward", "column_sums", "column_sums"]


@pytest.mark.parametrize("weight", ["trained", "frozen", None])
@pytest.mark.parametrize("bias", ["trained", "frozen", None])
def test_the_weight_and_the_bias_may_each_be_frozen_or_absent(weight, bias, launched, nan_in_fresh_memory):
    check(randn(7, 40), *(kind and randn(40, grad=kind == "trained") for kind in (weight, bias)))
    assert launched.count("column_sums") == [weight, bias].count("trained")


@pytest.mark.parametrize("name", ["kernels", "torch"])
def test_each_gradient_has_the_dtype_of_its_operand(name, backend):
    if name == "torch":
        backend("torch")
    check(randn(7, 64, dtype=BF16), randn(64, dtype=FP32), randn(64, dtype=BF16))


@pytest.mark.parametrize("rows", [BF16, FP32])
def test_autocast_gives_torchs_dtypes(rows):
    with torch.autocast(DEVICE, BF16):
        assert_matches(ops.layer_norm, torchs, randn(7, 64, dtype=rows), randn(64), randn(64))


def test_the_fp32_result_of_a_gpus_autocast_needs_no_cast_of_the_rows(monkeypatch):
    monkeypatch.setattr("liger_patch.ops._layer_norm.autocasts_to_fp32", lambda x: True)
    x, weight = randn(7, 64, dtype=BF16), randn(64, dtype=BF16)
    assert_matches(
        ops.layer_norm, lambda x, weight: torchs(x * torch.ones(1, device=DEVICE), None, None) * weight, x, weight
    )


def test_a_large_mean_costs_no_accuracy():
    x = randn(5, 333, grad=False) + 1e4
    torch.testing.assert_close(ops.layer_norm(x), torchs(x.double(), None, None).float(), atol=1e-5, rtol=0)
    assert ops.layer_norm(torch.full_like(x, 1234.567)).abs().max() < 1e-6


@each_layout
def test_strided_inputs(layout):
    check(*laid_out(layout, randn(2, 3, 5, 24)), *(randn(48)[::2].detach().requires_grad_() for _ in range(2)))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"bias has shape \[7\]; expected \[8\]"):
        ops.layer_norm(randn(2, 8), randn(8), randn(7))
    with pytest.raises(ValueError, match="eps is -1"):
        ops.layer_norm(randn(2, 8), eps=-1)
