"""Each of these holds its own plain form, which the `torch` backend and fp64 select."""

import pytest

from liger_patch import registry
from liger_patch.ops._gated_norm import gated_rms_norm
from liger_patch.ops._glu import joined_glu
from liger_patch.testing.accuracy import assert_matches
from tests.support import each_dtype, randn

pytestmark = pytest.mark.usefixtures("nan_in_fresh_memory")


def assert_matches_plain(function, *inputs):
    assert_matches(function, registry.references_only()(function), *inputs)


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
