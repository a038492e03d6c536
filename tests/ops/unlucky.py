"""The accuracy rule for results of any size.

The rule compares our error with plain torch's. Over thousands of elements that is steady; over three, or where one
element outweighs the rest, torch's roundings may all happen to be exact, and no kernel could match them. So plain
torch gets further tries in which each of its roundings falls at random, and the unchanged rule must hold against one.
"""

import functools

import torch
from torch._decomp import get_decompositions
from torch.utils._python_dispatch import TorchDispatchMode

from liger_patch.testing.accuracy import assert_accurate

TRIES = 24
FLUSHED = 1e-30  # a GPU's exponential flushes denormals, and one may have been multiplied by up to 1e8 since

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.bmm, aten.addmm}
ROUNDING = {aten.add, aten.sub, aten.mul, aten.div, aten.reciprocal, aten.pow, aten.rsqrt, aten.sum, aten.mean}
ROUNDING |= {aten.exp, aten.log, aten.log1p, aten.erf, aten.tanh, aten.sigmoid, *PRODUCTS}
# A fused op hides the roundings inside it, and their errors may outlast a cancellation.
FUSED = "_softmax _softmax_backward_data _log_softmax _log_softmax_backward_data logsumexp tanh_backward"
FUSED += " silu silu_backward gelu gelu_backward softplus softplus_backward"
STEPS = get_decompositions([getattr(aten, name) for name in FUSED.split()])


class Unlucky(TorchDispatchMode):
    """Moves the result of each arithmetic step by up to a unit in its last place.

    The two options are the shortcuts that docs/ops.md states: weights that are rebuilt from their log-sum-exp, and a
    tanh with an absolute error.
    """

    def __init__(self, seed, rebuilt_weights=False, tanh_error=0.0):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)
        self.rebuilt_weights, self.tanh_error = rebuilt_weights, tanh_error

    def noise(self, x):
        return 2 * torch.rand(x.shape, dtype=torch.float64, generator=self.generator) - 1

    def moved(self, x):
        moved = (x.double() * (1 + torch.finfo(x.dtype).eps * self.noise(x))).to(x.dtype)
        return torch.empty_like(x).copy_(moved.where(moved.isfinite(), x))

    def summed(self, x, size_of_terms):
        error = torch.finfo(torch.float32).eps * size_of_terms.nan_to_num(0, 0) * self.noise(x)
        return (x + error).to(x.dtype)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, operator.overloadpacket
        if kind is aten._softmax and self.rebuilt_weights:
            log_total = args[0].logsumexp(args[1], keepdim=True)
            hidden = log_total <= torch.finfo(log_total.dtype).min / 2  # a row that sees no key
            return self.moved((args[0] - self.moved(log_total).where(~hidden, log_total)).exp())
        if operator in STEPS:
            with self:
                return STEPS[operator](*args, **kwargs)
        if kind is aten.exp:  # on a GPU it multiplies by log2(e) first
            args = (self.moved(args[0]),)
        result = operator(*args, **kwargs)
        if kind in PRODUCTS:  # an fp32 sum, in any order: its roundings add up like a random walk
            a, b = (x.double() for x in args[-2:])
            result = self.summed(result, (a.square() @ b.square() * a.shape[-1] / 4).sqrt())
        if kind is aten.sum and result.is_floating_point():  # pairwise
            result = self.summed(result, operator(args[0].double().square(), *args[1:]).sqrt())
        narrows = kind is aten._to_copy and 1 < result.element_size() < args[0].element_size()
        if (narrows or kind in ROUNDING) and result.is_floating_point():
            result = self.moved(result)
        if kind is aten.tanh and self.tanh_error:
            result += self.tanh_error * self.noise(result)
        return result


def assert_all_accurate(ours, plain, exact, tries=TRIES, **shortcuts):
    """`ours` and `exact` map names to results, and `plain()` computes the same in plain torch on the CPU."""

    @functools.cache
    def attempt(index):
        if index == 0:
            return plain()
        with Unlucky(index, **shortcuts):
            return plain()

    assert ours.keys() == exact.keys()
    for what, result in ours.items():
        result = result.detach().cpu()
        target, failures = _within_range(exact[what].detach(), result), []
        for index in range(tries + 1):
            try:
                assert_accurate(result, attempt(index)[what], target, what)
                break
            except AssertionError as failure:
                failures.append(failure)
        else:
            raise failures[0]


def _within_range(exact, result):
    """`exact`, but for what lies beyond the ends of the result's dtype."""
    assert exact.shape == result.shape
    limits, result = torch.finfo(result.dtype), result.double()
    underflow = (result - exact).abs() <= max(limits.tiny * limits.eps, FLUSHED)
    overflow = result.isinf() & (exact * result.sign() > limits.max * (1 - 2 * limits.eps))
    return result.where(underflow | overflow, exact.double())
