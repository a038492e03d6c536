from functools import partial

import pytest

from liger_patch import ops, reference
from liger_patch.testing.accuracy import assert_matches
from tests.support import BF16, each_dtype, each_layout, laid_out, randn, tensor

PAIRS = {
    "swiglu": (ops.swiglu, reference.swiglu),
    "geglu": (ops.geglu, reference.geglu),
    "exact geglu": (partial(ops.geglu, approximate="none"), partial(reference.geglu, approximate="none")),
}
each_activation = pytest.mark.parametrize("activation", PAIRS)


@each_dtype
@each_activation
@pytest.mark.parametrize("shape", [(2, 9, 1536), (5, 37)])
def test_values_and_gradients(shape, activation, dtype, launched):
    assert_matches(*PAIRS[activation], randn(*shape, dtype=dtype, scale=3), randn(*shape, dtype=dtype))
    assert launched == ["glu_forward", "glu_backward"]


@each_activation
def test_extreme_gates_stay_finite(activation):
    gate = tensor([-1e4, -100.0, -20.0, 0.0, 20.0, 100.0, 1e4]).requires_grad_()
    assert_matches(*PAIRS[activation], gate, randn(7))


@each_layout
def test_strided_inputs(layout):
    assert_matches(*PAIRS["swiglu"], *laid_out(layout, randn(2, 3, 24)), randn(2, 3, 24))
    assert_matches(*PAIRS["swiglu"], randn(2, 3, 24), *laid_out(layout, randn(2, 3, 24)))


def test_mixed_dtypes_promote():
    assert_matches(*PAIRS["swiglu"], randn(4, 32, dtype=BF16), randn(4, 32))
