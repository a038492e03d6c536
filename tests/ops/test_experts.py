import functools

import pytest
import torch

from liger_patch import kernels, ops, registry
from liger_patch.reference import mixture
from liger_patch.testing.accuracy import assert_matches
from tests.support import BF16, DEVICE, FP32, each_dtype, each_layout, laid_out, randint, randn, tensor

pytestmark = pytest.mark.usefixtures("nan_in_fresh_memory")


def inputs(chosen, dtype=FP32, experts=5, hidden=40, inner=24):
    gate_up, down = (
        randn(experts, *shape, dtype=dtype, scale=shape[1] ** -0.5) for shape in ((2 * inner, hidden), (hidden, inner))
    )
    return randn(len(chosen), hidden, dtype=dtype), chosen, randn(*chosen.shape, dtype=dtype), gate_up, down


def assert_right(*tensors, **options):
    def function(*given):
        return ops.experts(*given[:5], **dict(zip(("gate_up_bias", "down_bias"), given[5:], strict=False)), **options)

    assert_matches(function, registry.references_only()(function), *tensors)


def test_a_worked_example():
    gate_up, down = tensor([[[1.0], [2.0]], [[3.0], [4.0]]]), tensor([[[10.0]], [[100.0]]])
    found = ops.experts(tensor([[1.0]]), tensor([[1, 0]]), tensor([[0.25, 0.5]]), gate_up, down)
    assert found.item() == pytest.approx(0.25 * 100 * 4 * 2.857722 + 0.5 * 10 * 2 * 0.731059)


@each_dtype
@pytest.mark.parametrize(("tokens", "top", "hidden", "inner"), [(1, 1, 8, 4), (150, 3, 136, 72), (300, 2, 512, 384)])
def test_accuracy(tokens, top, hidden, inner, dtype, launched):
    assert_right(*inputs(randint(5, tokens, top), dtype, 5, hidden, inner))
    assert {"experts_sort", "experts_product", "experts_outer", "experts_gate_backward", "experts_mix"} == set(launched)


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("owners", [[0], [4], [2], [1, 3]], ids=["first", "last", "middle", "two"])
def test_one_expert_takes_every_token_and_others_none(owners, dtype):
    given = inputs(tensor([owners] * 257), dtype)
    assert_right(*given)
    gradient = torch.autograd.grad(ops.experts(*given).sum(), given[3])[0]
    assert gradient.flatten(1).any(1).nonzero()[:, 0].tolist() == owners


def test_experts_whose_rows_end_on_and_beside_a_tiles_edge():
    chosen = torch.arange(8).repeat_interleave(torch.tensor([128, 127, 1, 0, 129, 63, 64, 65]))
    assert_right(*inputs(chosen[torch.randperm(len(chosen)), None].to(DEVICE), BF16, experts=8))


def test_more_choices_than_are_sorted_at_once():
    chosen = randint(7, 1100, 8) - 1
    routing = kernels.experts.sort(kernels.experts.Routing(chosen, chosen), 5)
    owners, order = chosen.flatten().sort(stable=True)
    order = order[(owners >= 0) & (owners < 5)]
    assert torch.equal(routing.order[: len(order)], order.int())
    assert routing.bounds.diff().tolist() == chosen[chosen >= 0].bincount()[:5].tolist()
    assert torch.equal(routing.places[order], torch.arange(len(order), device=DEVICE).int())
    assert (routing.places == -1).sum() == chosen.numel() - len(order)


def test_an_index_outside_the_experts_chooses_none():
    chosen = tensor([[0, 5], [-1, 2], [2**40, -(2**40)], [4, 4]])
    given = (*inputs(chosen), randn(5, 48), randn(5, 40))
    assert_right(*given)
    assert not ops.experts(*given[:5], down_bias=given[6])[2].any()


@each_dtype
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "clamped_silu"])
def test_biases_and_interleaved_gates(activation, dtype):
    given = (*inputs(randint(5, 37, 2), dtype, inner=72), randn(5, 144, dtype=dtype), randn(5, 40, dtype=dtype))
    # Rounding moves a 16-bit value across a near limit, and its gradient then jumps.
    assert_right(*given, activation=activation, interleaved=activation != "gelu", limit=1 if dtype == FP32 else 9)


@each_layout
def test_layouts(layout):
    x, chosen, *rest = inputs(randint(5, 37, 2))
    x, *rest = laid_out(layout, x, *rest)
    assert_right(x, chosen.mT.contiguous().mT, *rest)


def test_it_repeats_bit_for_bit():
    given = inputs(randint(5, 300, 4), BF16)
    first, second = (torch.autograd.grad(ops.experts(*given).square().sum(), given[:1] + given[2:]) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("normalises", [False, True])
@pytest.mark.parametrize(("experts", "top"), [(1, 1), (6, 2), (128, 8), (500, 10)])
def test_the_router(experts, top, normalises):
    logits, gains, upstream = randn(37, experts), randn(experts), randn(37, top)
    chosen, shares = mixture.route(logits, top, normalises, 0.7, gains)
    found = kernels.experts.route(logits, top, normalises, 0.7, gains)
    assert torch.equal(found.chosen.long(), chosen)
    torch.testing.assert_close(found.shares, shares)
    gradients = kernels.experts.route_backward(upstream, logits, found.chosen, normalises, 0.7, gains)
    torch.testing.assert_close(gradients, torch.autograd.grad(shares, (logits, gains), upstream))


def test_the_router_takes_the_first_of_equals_and_hands_a_nan_on():
    logits = tensor([[1, 2, 2, 2, 0], [0, 1, torch.nan, 3, 2], [torch.nan] * 5, [-torch.inf] * 4 + [0]])
    found = kernels.experts.route(logits, 2, True, 1.0, None)
    assert found.chosen.tolist() == [[1, 2], [2, 3], [0, 1], [4, 0]]
    assert found.shares[[0, 3]].tolist() == [[0.5, 0.5], [1, 0]] and found.shares[1:3].isnan().all()


@pytest.mark.parametrize(
    ("place", "wrong", "message"),
    [
        (1, lambda x: x.float(), "chosen is torch.float32"),
        (2, lambda x: x[:, :1], r"weights has shape \[3, 1\]; expected \[3, 2\]"),
        (3, lambda x: x.mT, r"gate_up has shape \[5, 40, 48\]; expected \[5, 48, 40\]"),
        (4, functools.partial(torch.Tensor.to, dtype=BF16), "down is torch.bfloat16; expected torch.float32"),
    ],
)
def test_bad_arguments(place, wrong, message):
    given = list(inputs(randint(5, 3, 2)))
    given[place] = wrong(given[place])
    with pytest.raises((TypeError, ValueError), match=message):
        ops.experts(*given)
