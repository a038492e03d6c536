from functools import partial
from math import inf, nan

import pytest
import torch

from liger_patch import ops, reference
from liger_patch.testing.accuracy import assert_matches
from tests.support import DEVICE, each_dtype, each_layout, laid_out, randn, tensor

WIDE = 40001
each_width = pytest.mark.parametrize("width", [4, 2000, WIDE])


def check(x, **options):
    assert_matches(partial(ops.sparsemax, **options), partial(reference.sparsemax, **options), x)


def widened(values, width):
    return tensor([*values, *[-inf] * (width - len(values))])


@each_dtype
@pytest.mark.parametrize("scale", [0.01, 3])
@pytest.mark.parametrize("shape", [(2, 20, 1024), (5, 37), (3, 1), (2, WIDE)])
def test_values_and_gradients(shape, scale, dtype, launched):
    check(randn(*shape, dtype=dtype, scale=scale))
    assert launched == ["sparsemax_wide_forward" if shape[-1] == WIDE else "sparsemax_forward", "sparsemax_backward"]


@each_width
def test_it_agrees_with_the_entmax_package(width):
    entmax = pytest.importorskip("entmax")
    assert_matches(ops.sparsemax, entmax.sparsemax, randn(3, width))


@each_width
def test_masked_entries_get_no_weight(width):
    assert ops.sparsemax(widened([1.0, 0.5], width)).tolist() == [0.75, 0.25] + [0.0] * (width - 2)


@each_width
@pytest.mark.parametrize("function", [ops.sparsemax, reference.sparsemax])
def test_a_row_that_is_all_masked_gives_zeros_and_no_gradient(function, width):
    x = widened([], width).requires_grad_()
    y = function(x)
    y.backward(torch.ones_like(y))
    assert not y.any() and not x.grad.any()


@each_width
def test_ties_share_equally_and_an_entry_at_the_threshold_gets_no_gradient(width):
    x = widened([2.0, 2.0, 1.5, 0.0], width).requires_grad_()
    y = ops.sparsemax(x)
    y[0].backward()
    assert (y[:4].tolist(), x.grad[:4].tolist()) == ([0.5, 0.5, 0.0, 0.0], [0.5, -0.5, 0.0, 0.0])
    check(torch.full((width,), 1e4, device=DEVICE))


@each_width
@pytest.mark.parametrize("broken", [nan, inf])
def test_a_broken_entry_spoils_its_row_alone(broken, width):
    x = torch.stack([widened([1.0, broken, 0.0], width), widened([1.0, 0.5], width)])
    y = ops.sparsemax(x)
    assert y[0].isnan().all() and y[1, :2].tolist() == [0.75, 0.25]


def test_a_support_that_shares_columns_of_the_tiled_form():
    x = randn(2, WIDE, grad=False)
    x[:, 7::8192] = 9 + randn(2, 5, scale=0.1, grad=False)
    check(x.requires_grad_())


@pytest.mark.parametrize(("shape", "dim"), [((4, 5, 6), 0), ((4, 5, 6), -2), ((2, WIDE, 2), 1)])
def test_any_dim(shape, dim):
    check(randn(*shape), dim=dim)


@each_layout
def test_strided_inputs(layout):
    check(*laid_out(layout, randn(2, 3, 24)))


@pytest.mark.parametrize(("width", "level"), [(4096, 1e-4), (131072, 0.1), (50000, 0.001)])
def test_many_ties_just_above_the_threshold(width, level):
    x = torch.full((width,), level, device=DEVICE)
    x[0] = 1
    y = ops.sparsemax(x)
    assert y.double().sum().item() == pytest.approx(1, abs=2e-5) and y.all()


def test_weights_too_small_for_fp16_keep_their_gradient():
    check(randn(16, 4096, dtype=torch.float16, scale=1e-3))


def test_bf16_entries_that_fall_exactly_on_the_threshold_stay_outside_the_support():
    check(randn(400, 64, dtype=torch.bfloat16))
