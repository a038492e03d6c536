import math
from functools import partial

import pytest
import torch

from liger_patch import ops, reference
from liger_patch.testing.accuracy import assert_matches
from tests.support import BF16, FP32, each_dtype, each_layout, laid_out, randn

WIDE = 70001


def check(x, **options):
    assert_matches(partial(ops.softmax, **options), partial(reference.softmax, **options), x)


@each_dtype
@pytest.mark.parametrize("shape", [(2, 40, 1024), (5, 37), (3, 1), (2, 8192)])
def test_a_row_that_fits(shape, dtype, launched):
    check(randn(*shape, dtype=dtype, scale=3))
    assert launched == ["softmax_forward", "softmax_backward"]


@each_dtype
@pytest.mark.parametrize("width", [WIDE, 300_000])
def test_a_row_that_does_not(width, dtype, launched):
    check(randn(2, width, dtype=dtype, scale=3))
    assert launched == ["softmax_wide", "softmax_wide"]


@pytest.mark.parametrize(("shape", "dim"), [((4, 5, 6), 0), ((4, 5, 6), -2), ((2, WIDE, 2), 1)])
def test_any_dim(shape, dim):
    check(randn(*shape), dim=dim)
    assert ops.softmax(randn(*shape), dim).is_contiguous()


@each_layout
def test_strided_inputs(layout):
    check(*laid_out(layout, randn(2, 3, 24)))


@pytest.mark.parametrize("width", [20, WIDE])
def test_masked_entries_and_broken_rows_come_out_as_in_torch(width):
    x = randn(5, width, grad=False)
    x[0, : width - 3], x[1], x[2, 5], x[3] = -math.inf, -math.inf, math.nan, torch.finfo(FP32).min
    x[4] += 1e4
    check(x)


def test_dtype_widens_as_it_loads():
    x = randn(4, 50, dtype=BF16)
    assert_matches(partial(ops.softmax, dtype=FP32), lambda x: x.softmax(-1, torch.promote_types(x.dtype, FP32)), x)


@pytest.mark.gpu
def test_wide_rows_that_outnumber_the_processors_give_the_same_bits_twice():
    x = randn(600, 131072, dtype=BF16)
    check(x)
    assert torch.equal(ops.softmax(x), ops.softmax(x))
