"""Each of these holds its own plain form, which the `torch` backend and fp64 select."""

import pytest
import torch

from liger_patch import registry
from liger_patch.ops._experts import clamped_glu, mixture
from liger_patch.ops._gated_norm import gated_rms_norm
from liger_patch.ops._glu import joined_glu
from liger_patch.testing.accuracy import assert_matches
from tests.support import DEVICE, each_dtype, randn

pytestmark = pytest.mark.usefixtures("nan_in_fresh_memory")


def assert_matches_plain(function, *inputs):
    assert_matches(function, registry.references_only()(function), *inputs)


@each_dtype
@pytest.mark.parametrize(("tokens", "width", "top"), [(1, 8, 1), (37, 1100, 3)])
def test_mixture(tokens, width, top, dtype, launched):
    chosen = torch.rand(tokens, 5).topk(top).indices.to(DEVICE) + 1  # the first and the last expert get no token

    def experts(rows, ends, owners):
        assert torch.equal(ends, owners.bincount(minlength=7).cumsum(0).int()) and (owners.diff() >= 0).all()
        return rows * 2 ** owners[:, None]

    inputs = randn(tokens, width, dtype=dtype), randn(tokens, top, dtype=dtype)
    assert_matches_plain(lambda x, weights: mixture(x, chosen, weights, 7, experts), *inputs)
    assert launched == ["experts_mix", "experts_mix_backward", "experts_mix"]


@each_dtype
def test_clamped_glu_on_and_past_its_limits(dtype, launched):
    gate_up = randn(37, 206, dtype=dtype, scale=3)
    gate_up.data[0, :4] = torch.tensor([2, 2, -2, -2])
    assert_matches_plain(lambda x: clamped_glu(x, 1.702, 2), gate_up)
    assert launched == ["clamped_glu"] * 2


@each_dtype
@pytest.mark.parametrize("kind", ["silu", "tanh"])
def test_joined_glu(kind, dtype, launched):
    assert_matches_plain(lambda x: joined_glu(x, kind), randn(2, 5, 206, dtype=dtype))
    assert launched == ["glu_forward", "glu_backward"]


@each_dtype
@pytest.mark.parametrize(("rows", "width"), [(1, 100), (1500, 128)])
def test_gated_norm(rows, width, dtype, launched):
    x, gate = randn(rows, width, dtype=dtype), randn(rows, 2 * width, dtype=dtype)
    assert_matches_plain(lambda x, z, w: gated_rms_norm(x, z[:, width:], w, 1e-6), x, gate, randn(width, dtype=dtype))
    assert launched == ["gated_norm", "gated_norm", "column_sums"]
