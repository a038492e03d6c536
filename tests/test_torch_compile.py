import pytest
import torch

from liger_patch import ops
from tests import calls
from tests.support import BF16, ON_GPU


@pytest.mark.parametrize("op", calls.ARGUMENTS)
def test_it_compiles_as_one_graph(op, launched):
    torch.compiler.reset()
    function = torch.compile(getattr(ops, op), fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    for length in (12, 21):  # the second makes the length a symbol
        arguments = calls.ARGUMENTS[op](length, BF16)
        expected = calls.both_passes(getattr(ops, op), *arguments)
        eager_launches = launched.copy()
        launched.clear()
        # Eager code alone may defer the head's gradient, which rounds once more.
        slack = {"rtol": 0.02, "atol": 0.004} if op == "linear_cross_entropy" else {}
        torch.testing.assert_close(calls.both_passes(function, *arguments), expected, **slack)
        assert launched == eager_launches
        launched.clear()


@pytest.mark.parametrize("op", calls.ARGUMENTS)
@pytest.mark.exhaustive
def test_it_keeps_its_kernels_when_every_size_is_a_symbol(op, launched):
    torch.compiler.reset()
    arguments = calls.ARGUMENTS[op](12, BF16)
    expected, eager_launches = calls.both_passes(getattr(ops, op), *arguments), launched.copy()
    launched.clear()
    function = torch.compile(getattr(ops, op), fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(calls.both_passes(function, *arguments), expected)
    assert launched and launched == eager_launches


def test_one_tensor_may_be_given_twice():
    x = calls.ARGUMENTS["attention"](9, BF16)[0]
    compiled = torch.compile(lambda x: ops.attention(x, x, x), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), ops.attention(x, x, x))
