"""The FP8 kernels against their twins, and a layer in FP8 against its reference."""

import functools
from dataclasses import replace

import pytest
import torch

from liger_patch import kernels
from liger_patch.engine.call import reference, run_layer
from liger_patch.engine.linear import FP8Group, fp8_product
from liger_patch.reference import fp8
from liger_patch.testing import targets
from tests.engine import layers
from tests.support import BF16, FP16, FP32, ON_GPU, each_dtype, exhaustive, randn
from tests.test_other_gpus import compiling

pytestmark = pytest.mark.usefixtures("nan_in_fresh_memory")


def uneven(count, width, dtype=BF16):
    """Rows whose sizes lie far apart, the first of them zeros."""
    x = randn(count, width, grad=False) * randn(count, 1, scale=2, grad=False).exp()
    return x.index_fill_(0, x.new_zeros(1, dtype=torch.long), 0).to(dtype)


def assert_equal(ours, twin):
    for actual, expected in zip(ours, twin, strict=True):
        assert torch.equal(actual.float().flatten(), expected.float().flatten())


def filled(x):
    return torch.nn.functional.pad(x, (0, 0, 0, -len(x) % 16))


@each_dtype
@pytest.mark.parametrize(("count", "width"), [(1, 16), (150, 144), (3, 32784)])
def test_the_casts_round_as_their_twins(count, width, dtype):
    x = uneven(count + 1, 2 * width, dtype)[-count:, width:]
    assert_equal(rows := kernels.fp8.rows(x), twin := fp8.rows(filled(x)))
    assert_equal(kernels.fp8.transposed(rows), fp8.transposed(*twin))
    largest = rows.values[:count].float().abs().amax(1)
    assert ((largest >= 224) & (largest <= 448)).all()
    assert ((rows.values.float() * rows.scales)[:count] - x).norm() < 0.04 * x.float().norm()


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_an_overflow_is_not_hidden(value):
    x = uneven(16, 32, FP16)
    x[3, 5] = value
    rows, other = kernels.fp8.rows(x), kernels.fp8.rows(uneven(16, 32))
    assert fp8_product.product(rows, other, FP16).isfinite().all(1).tolist() == [row != 3 for row in range(16)]
    assert not fp8_product.product(*map(kernels.fp8.transposed, (rows, other)), FP32).isfinite().all()


def test_the_gated_kernels_cast_what_they_compute():
    gate_up, dy = uneven(37, 288), uneven(37, 144)
    product, again, dgate_up = torch.empty_like(dy), torch.empty_like(dy), torch.empty_like(gate_up)
    assert_equal(kernels.fp8_glu.forward(product, gate_up, "silu"), fp8.rows(filled(product)))
    rows = kernels.fp8.Rows.empty(37, 144, dy)
    assert_equal(kernels.fp8_glu.backward(dgate_up, again, rows, dy, gate_up, "silu"), fp8.rows(filled(dgate_up)))
    assert_equal(rows, fp8.rows(filled(again)))
    kernels.glu.backward_joined(gate_up, dy, gate_up, "silu", True)
    torch.testing.assert_close((product, again, dgate_up), (dy, dy, gate_up))


def test_a_refresh_casts_only_the_rows_that_changed():
    weight = uneven(80, 272)
    rows, samples = kernels.fp8.Rows.empty(80, 272, weight), weight.new_full((80, 16), torch.nan, dtype=FP32)
    kernels.fp8.refresh(*rows, samples, weight)
    assert_equal(rows, fp8.rows(weight))
    rows.scales.zero_()
    weight[70] *= 1.01
    kernels.fp8.refresh(*rows, samples, weight)
    assert not rows.scales[:64].any()
    assert_equal([each[64:] for each in rows], fp8.rows(weight[64:]))


def test_the_emulation_refuses_what_a_gpu_would():
    a, b = fp8.rows(torch.randn(32, 48)), fp8.rows(torch.randn(16, 48))
    for left, right, message in [
        (a, (b[0].t().contiguous().t(), b[1]), "column-major"),
        (a, (b[0][:8], b[1][:8]), "multiples of 16"),
        (a, (b[0], b[1].amax(0)), "one scale a factor"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            fp8_product.product(left, right, BF16)


def in_fp8(call):
    def converted(block):
        groups = {name: x for name, x in block._asdict().items() if any(x is each for each in block.groups)}
        return block._replace(**{name: FP8Group(each.linears) for name, each in groups.items()})

    steps = tuple(step._replace(block=converted(step.block)) for step in call.layer.steps)
    return replace(call, layer=replace(call.layer, steps=steps))


def results(function, x, call, upstream):
    out = function(x, call)[0]
    leaves = {name: each for name, each in ({"x": x} | call.parameters).items() if each.requires_grad}
    return {"update": out - x} | dict(zip(leaves, torch.autograd.grad(out, leaves.values(), upstream), strict=True))


def errors(ours, expected):
    return {name: ((ours[name] - x).float().norm() / x.float().norm()).item() for name, x in expected.items()}


@pytest.mark.parametrize(
    ("settings", "frozen"),
    [
        ({}, ()),
        ({"bias": True}, ("k", "up", "gate.bias")),
        ({"rank": 3}, ("q", "k", "v", "o", "gate", "up", "down")),
        ({"bits": 4, "rank": 3, "bias": True}, ()),
        ({"qk": "head", "post": True, "keys_as_values": True, "norms_values": True, "activation": "tanh"}, ()),
    ],
    ids=["full", "partly frozen", "lora", "qlora", "gemma4"],
)
@pytest.mark.parametrize("dtype", [BF16, *exhaustive(FP16, FP32)])
def test_a_layer_is_as_accurate_as_its_reference(settings, frozen, dtype, launched):
    """One flipped rounding spreads, so each is compared with the layer that has no FP8."""
    x, plain = layers.layer(dtype, 16, hidden=64, **settings)
    for name in frozen:
        plain.parameters[name].requires_grad_(False)
    (call := in_fp8(plain)).check(x)
    through = functools.partial(results, x=x, upstream=torch.randn_like(x))
    ours, twin = through(run_layer, call=call), through(reference, call=call)
    assert {"fp8_rows", "fp8_transpose", "fp8_glu_forward", "fp8_glu_backward"} <= set(launched)
    exact = through(reference, call=plain)
    assert [each.dtype for each in ours.values()] == [each.dtype for each in exact.values()]
    allowed, found = errors(twin, exact), errors(ours, exact)
    assert 0.02 < allowed["update"] < 0.15
    assert not {name: error for name, error in found.items() if not error < 2 * allowed[name] + 0.02}
    assert_equal(through(run_layer, call=replace(call, recompute=True)).values(), ours.values())


@pytest.mark.parametrize(("tokens", "dtype"), [(1, BF16), (37, FP16), (150, FP32)])
def test_one_group_rounds_as_its_reference(tokens, dtype):
    call = in_fp8(layers.layer(dtype, 16, hidden=64, bias=True, rank=3)[1])
    group, run = call.layer.steps[0].block.qkv, call.start(1)
    x, dy = randn(tokens, 64, dtype=dtype), randn(tokens, 128, dtype=dtype, grad=False)
    run.needs, y = group.names, group.reference(run, x)
    gradients = torch.autograd.grad(y, [x, *map(call.parameters.get, group.names)], dy)
    with torch.no_grad():
        ours = {"y": group.forward(run, x)}
        ours["x"], pending = group.backward(run, dy)
        pending(x)
    expected = {"y": y} | dict(zip(("x", *group.names), gradients, strict=True))
    assert max(errors(ours | run.gradients, expected).values()) < 0.01  # FP8's own error is 0.04


@pytest.mark.skipif(ON_GPU, reason="needs no GPU, and the machines without one run it")
@pytest.mark.parametrize("target", ["sm_90", *exhaustive("sm_89", "sm_100")])
def test_the_kernels_compile_once_for_all_lengths(target):
    def launch(count):
        gate_up, dy = torch.empty(count, 28672, dtype=BF16), torch.empty(count, 14336, dtype=BF16)
        kernels.fp8.transposed(rows := kernels.fp8.rows(dy))
        kernels.fp8_glu.forward(dy, gate_up, "silu")
        kernels.fp8_glu.backward(gate_up, dy, None, dy, gate_up, "silu")
        kernels.fp8_glu.backward(None, None, rows, dy, gate_up, "silu")

    with compiling(target) as compiled:
        weight = torch.empty(32, 4096, dtype=BF16)
        kernels.fp8.refresh(*(rows := kernels.fp8.rows(weight)), torch.empty(32, 16), weight)
        kernels.fp8.transpose_into(*kernels.fp8.Rows.empty(4096, 32, weight), weight, None, rows.scales)
        launch(37)
        count = len(compiled)
        for length in (1, 64, 301):
            launch(length)
        assert len(compiled) == count
    for kernel in compiled if target == "sm_90" else ():
        usage = targets.usage(kernel)
        assert usage.wide_loads and usage.spilled_bytes <= 64 * (kernel.name == "fp8_glu_backward"), kernel.name
