from functools import partial

import pytest
import torch

from liger_patch import ops, reference
from liger_patch.testing.accuracy import assert_matches
from tests.support import BF16, FP32, each_dtype, each_layout, laid_out, randn

KINDS = {"llama": {}, "gemma": {"offset": 1.0, "cast_first": False}}


def check(x, weight, **kind):
    assert_matches(partial(ops.rms_norm, eps=1e-5, **kind), partial(reference.rms_norm, eps=1e-5, **kind), x, weight)


@each_dtype
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(3, 700, 64), (9, 1152), (5, 37)])
def test_values_and_gradients(shape, kind, dtype, launched):
    check(randn(*shape, dtype=dtype), randn(shape[-1], dtype=dtype), **KINDS[kind])
    assert launched == ["rms_norm_forward", "rms_norm_backward", "column_sums"]


@pytest.mark.parametrize("kind", KINDS)
def test_an_fp32_weight_on_bf16_rows_gives_the_stock_dtype(kind):
    check(randn(7, 64, dtype=BF16), randn(64, dtype=FP32), **KINDS[kind])


def test_the_cast_orders_round_as_their_families_do():
    x, weight = randn(64, 64, dtype=BF16), randn(64, dtype=BF16)
    for cast_first in (True, False):
        ours = ops.rms_norm(x, weight, cast_first=cast_first)
        assert (ours == reference.rms_norm(x, weight, 1e-6, 0, cast_first)).float().mean() > 0.99
        assert (ours == reference.rms_norm(x, weight, 1e-6, 0, not cast_first)).float().mean() < 0.9


@each_layout
def test_strided_inputs(layout):
    check(*laid_out(layout, randn(2, 3, 5, 24)), randn(48)[::2].detach().requires_grad_())


def test_heads_transposed_out_of_a_projection_keep_their_layout():
    x = randn(2, 5, 3, 16).transpose(1, 2)
    assert ops.rms_norm(x, randn(16)).stride() == x.stride()


def test_frozen_or_absent_weight():
    check(randn(4, 32), randn(32, grad=False))
    check(randn(4, 32, grad=False), randn(32))
    check(randn(4, 32), None)


def test_zero_eps_puts_no_nan_in_the_weight_gradient():
    assert_matches(partial(ops.rms_norm, eps=0), partial(reference.rms_norm, eps=0), randn(3, 32), randn(32))


def test_the_incoming_gradient_is_not_overwritten():
    x, residual, upstream = randn(4, 32), randn(4, 32), randn(4, 32, grad=False)
    (ops.rms_norm(x, randn(32)) + 2 * residual).backward(upstream)
    assert torch.equal(residual.grad, 2 * upstream)
