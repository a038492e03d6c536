import math

import pytest
import torch
import triton
import triton.language as tl

from liger_patch import ops, reference
from liger_patch.kernels.launcher import launch
from liger_patch.ops import tl_softplus, tl_softplus2
from liger_patch.testing.accuracy import assert_matches
from tests.support import DEVICE, each_dtype, each_layout, laid_out, randn, tensor

each_base = pytest.mark.parametrize("op", ["softplus", "softplus2"])


@each_dtype
@each_base
@pytest.mark.parametrize("shape", [(3, 2500), ()])
def test_values_and_gradients(shape, op, dtype, launched):
    assert_matches(getattr(ops, op), getattr(reference, op), randn(*shape, dtype=dtype, scale=8))
    assert launched == ["softplus_forward", "softplus_backward"]


@each_base
def test_every_value_is_accurate_relative_to_itself(op):
    x = torch.linspace(-80, 25, 4201, device=DEVICE)
    # At x = -80 the rounding of x * log2(e) alone is worth 4e-6.
    torch.testing.assert_close(getattr(ops, op)(x).double(), getattr(reference, op)(x.double()), rtol=1e-5, atol=0)


def test_special_values():
    assert ops.softplus(tensor([-18.0])).item() == pytest.approx(1.523e-8, rel=1e-4, abs=0)
    assert (
        ops.softplus(tensor([20.5, 1e30, math.inf, -math.inf])).tolist() == tensor([20.5, 1e30, math.inf, 0]).tolist()
    )
    assert ops.softplus2(tensor([15.5, 0.0])).tolist() == [15.5, 1.0]
    assert ops.softplus(tensor([math.nan])).isnan().all()


@each_layout
def test_strided_inputs(layout):
    assert_matches(ops.softplus, reference.softplus, *laid_out(layout, randn(2, 3, 24)))
    assert_matches(ops.softplus_gate, reference.softplus_gate, *laid_out(layout, randn(2, 3, 24)), randn(24), randn(24))


@each_dtype
@pytest.mark.parametrize("shape", [(2, 2100, 12), (5, 300)])
def test_gate(shape, dtype, launched):
    a, a_log, dt_bias = randn(*shape, dtype=dtype, scale=8), randn(shape[-1]), randn(shape[-1], dtype=dtype)
    assert_matches(ops.softplus_gate, reference.softplus_gate, a, a_log, dt_bias)
    assert launched == ["softplus_gate_forward", "softplus_gate_backward", "column_sums"]


@triton.jit
def users_kernel(x, out):
    values = tl.load(x + tl.arange(0, 4))
    tl.store(out + tl.arange(0, 4), tl_softplus(values) + tl_softplus2(values))


def test_the_device_functions_serve_a_users_kernel():
    x, out = tensor([-3.0, 0.0, 2.0, 30.0]), tensor([0.0] * 4)
    launch(users_kernel, 1, x.device, x, out)
    torch.testing.assert_close(out, reference.softplus(x) + reference.softplus2(x))
