"""The rule must be able to fail."""

import pytest
import torch

from liger_patch.testing.accuracy import assert_matches
from tests.support import each_dtype, randn


def slightly_off(x):
    return x.sin() * (1 + 20 * torch.finfo(x.dtype).eps)


def one_element_off(x):
    return x.sin() + 0.1 * (x == x.max())


def wrong_gradient(x):
    return x.sin() + 0.1 * (x - x.detach())


def overwriting(x):
    y = x.clone().sin()
    x.data.zero_()
    return y


@each_dtype
@pytest.mark.parametrize(
    "wrong", [slightly_off, one_element_off, wrong_gradient, overwriting, lambda x: x.sqrt().square().sin()]
)
def test_it_catches(wrong, dtype):
    assert_matches(torch.sin, torch.sin, randn(4000, dtype=dtype))
    with pytest.raises(AssertionError):
        assert_matches(wrong, torch.sin, randn(4000, dtype=dtype))
