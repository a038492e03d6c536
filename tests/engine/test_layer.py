"""Every block, linear and shape of layer against its reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from liger_patch import kernels
from liger_patch.engine.batch import Batch
from liger_patch.engine.blocks.attention import KEYS_AND_VALUES
from liger_patch.engine.blocks.delta import INPUTS_AND_STATE
from liger_patch.engine.blocks.experts import ROUTER_LOGITS
from liger_patch.engine.call import reference
from liger_patch.engine.decoding import Decoding
from liger_patch.engine.run import Positions, Unsupported
from liger_patch.testing.accuracy import assert_accurate
from tests.engine.layers import KINDS, assert_matches_its_reference, cache_for, layer, output
from tests.support import BF16, DEVICE, FP16, FP32, ON_GPU, each_dtype, tensor

each_kind = pytest.mark.parametrize("kind", KINDS)


@each_dtype
@each_kind
def test_accuracy(kind, dtype, nan_in_fresh_memory, launched):
    assert_matches_its_reference(*layer(dtype, **KINDS[kind]))
    mixing = {"delta_gradients", "causal_conv_spread"} if "delta" in KINDS[kind] else {"head_rope_backward"}
    assert {*mixing, "residual_add"} <= set(launched)


@each_kind
def test_recomputed_with_what_a_cache_holds_as_outputs(kind, nan_in_fresh_memory):
    x, call = layer(FP32, **KINDS[kind], length=11)
    ranges, outputs = Batch((2, 11), x.device, None, None).mask(4)[:, 0], KEYS_AND_VALUES
    if "delta" in KINDS[kind]:  # padding on both sides, and packed documents
        real, starts = np.array([[0, 0] + [1] * 6 + [0] * 3]) == 1, np.array([[0, 0, 0, 3, 4, 4, 4, 4, 4, 9, 9]])
        rows = Batch((1, 11), x.device, real, None), Batch((1, 11), x.device, None, starts)
        ranges, outputs = torch.cat([each.mask(None)[:, 0] for each in rows]), INPUTS_AND_STATE
    positions = call.positions._replace(ranges=ranges)
    assert_matches_its_reference(x, replace(call, positions=positions, recompute=True, outputs=outputs))


@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("recompute", [False, True])
def test_the_gates_gradient_inside_the_product(dtype, recompute, nan_in_fresh_memory, launched, monkeypatch):
    if ON_GPU and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it is written for Hopper")
    monkeypatch.setattr(kernels.glu_product, "suits", lambda *_: True)
    x, call = layer(dtype, **KINDS["llama"], hidden=128, length=75)
    assert_matches_its_reference(x, replace(call, recompute=recompute))
    assert "glu_product_backward" in launched and "glu_backward" not in launched


@pytest.mark.parametrize(
    ("kind", "trained"),
    [("qwen3", "k_norm"), ("qwen3", "down"), ("olmo2", "q_norm"), ("gemma3", "pre_mlp_norm"), ("phi3", "gateup.b")]
    + [("qwen3.5", name) for name in ("conv", "dt_bias", "gain", "b")]
    + [("shared expert", name) for name in ("router", "gate_ups.a", "gate_ups.b", "downs", "shared_gate.b")]
    + [("gpt-oss", "downs.bias"), ("gemma4 with experts", "gains"), ("gemma4 with experts", "experts_norm")],
)
def test_one_tensor_trains_alone(kind, trained):
    x, call = layer(FP32, **KINDS[kind], length=5)
    for name, each in (*call.parameters.items(), ("x", x)):
        each.requires_grad_(name == trained)
    outs = output(x, call), reference(x, call)[0]
    found = [torch.autograd.grad(out.square().sum(), call.parameters[trained]) for out in outs]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["experts", "shared expert", "gpt-oss", "gemma4 with experts"])
def test_a_choice_among_experts_with_the_routers_logits_as_an_output(kind, nan_in_fresh_memory, launched):
    x, call = layer(FP32, **KINDS[kind], top=2, length=19)
    assert_matches_its_reference(x, replace(call, outputs=(ROUTER_LOGITS,)))
    assert {"experts_route", "experts_product", "experts_outer", "experts_route_backward"} <= set(launched)


@each_dtype
@pytest.mark.parametrize("kind", ["shared expert", "gpt-oss"])
def test_a_decoding_step_of_few_choices_sorts_nothing(kind, dtype, nan_in_fresh_memory, launched):
    x, call = layer(dtype, **KINDS[kind], length=1)
    state = cache_for(x[:1], call).state(0, tensor([1]), prompt=False)
    wide = replace(call, parameters={name: each.double() for name, each in call.parameters.items()})
    with torch.no_grad():
        found = Decoding().run_layer(x[:1], call, state)
        assert_accurate(found, reference(x[:1], call)[0], reference(x[:1].double(), wide)[0])
    assert "experts_product" in launched and "experts_sort" not in launched


@each_kind
def test_decoding_gives_what_the_whole_sequence_does(kind):
    x, call = layer(FP32, **KINDS[kind], length=6)
    cache = cache_for(x, call)
    with torch.no_grad():
        expected = reference(x, call)[0]
        for start, end in ((0, 3), (3, 4), (4, 5), (5, 6)):
            positions = Positions(*(each[:, start:end].contiguous() for each in call.positions[:2]), None)
            state = cache.state(0, tensor([end, end]), prompt=start == 0)
            found = Decoding().run_layer(x[:, start:end], replace(call, positions=positions), state)
            torch.testing.assert_close(found, expected[:, start:end], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("k", (48, 72)), ("down", (64, 144)), ("up", (100, 72)), ("q_norm", (64,)), ("pre_mlp_norm", (64,))],
)
def test_a_parameter_of_another_size_is_refused(name, shape):
    x, call = layer(BF16, **KINDS["qwen3"])
    call.parameters[name] = torch.zeros(shape, dtype=BF16, device=DEVICE)
    with pytest.raises(Unsupported):
        call.check(x)
