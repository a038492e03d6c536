"""The fused layer against its twin in `reference`, at sizes that the tiny models do not reach."""

import pytest
import torch

from liger_patch import kernels
from liger_patch.ops._decoder_layer import decoder_layer, misfit
from liger_patch.ops._layer_passes import Call
from liger_patch.reference import layer as reference
from liger_patch.reference.layer import Adapter, Norm, Positions, Settings
from liger_patch.testing.accuracy import assert_matches
from tests.support import BF16, DEVICE, FP16, ON_GPU, each_dtype, randn

KINDS = {
    "llama": {"size": 64, "gains": "100010"},
    "qwen2 with adapters": {"size": 24, "gains": "100010", "bias": True, "rank": 3},
    "qwen3": {"size": 128, "gains": "111010"},
    "gemma3": {"size": 80, "gains": "111111", "norm": Norm(1e-3, 1.0, False), "softcap": 3.0, "activation": "tanh"},
}


def layer(dtype, size, gains, norm=None, bias=False, rank=0, softcap=None, activation="silu", hidden=72, length=37):
    q, kv, wide = 4 * size, 2 * size, 2 * hidden
    parameters = []
    for rows, columns in (
        (q, hidden),
        (kv, hidden),
        (kv, hidden),
        (hidden, q),
        (wide, hidden),
        (wide, hidden),
        (hidden, wide),
    ):
        shapes = ((rows, columns), bias and (rows,), rank and (rank, columns), rank and (rows, rank))
        parameters += [randn(*shape, dtype=dtype, scale=shape[-1] ** -0.5) if shape else None for shape in shapes]
    widths = (hidden, size, size, hidden, hidden, hidden)
    parameters += [
        randn(n, dtype=dtype, scale=0.7) if has == "1" else None for n, has in zip(widths, gains, strict=True)
    ]
    norms = tuple((norm or Norm(1e-3, 0.0, True)) if has == "1" else None for has in gains)
    settings = Settings(norms, (Adapter(0.5, 0.0) if rank else None,) * 7, size, size**-0.5, softcap, activation)
    angles = randn(1, length, size, grad=False)
    return (
        randn(2, length, hidden, dtype=dtype),
        Positions(angles.cos().to(dtype), angles.sin().to(dtype), None),
        parameters,
        settings,
    )


def assert_layer_matches(dtype, recompute, **kind):
    x, positions, parameters, settings = layer(dtype, **kind)
    assert misfit(x, dtype, parameters, settings) is None

    def ours(x, cos, sin, *parameters):
        return decoder_layer(x, Call(Positions(cos, sin, None), parameters, settings, dtype, recompute))

    def plain(x, cos, sin, *parameters):
        return reference.decoder_layer(x, Positions(cos, sin, None), parameters, settings)

    assert_matches(ours, plain, x, *positions[:2], *parameters)


@each_dtype
@pytest.mark.parametrize("kind", KINDS)
def test_accuracy(kind, dtype, nan_in_fresh_memory, launched):
    assert_layer_matches(dtype, False, **KINDS[kind])
    assert {"head_rope_forward", "head_rope_backward", "residual_add"} <= set(launched)


@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("recompute", [False, True])
def test_the_gates_gradient_inside_the_product(dtype, recompute, nan_in_fresh_memory, launched, monkeypatch):
    if ON_GPU and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it is written for Hopper")
    monkeypatch.setattr(kernels.glu_product, "suits", lambda *_: True)
    assert_layer_matches(dtype, recompute, **KINDS["llama"], hidden=128, length=75)
    assert "glu_product_backward" in launched and "glu_backward" not in launched


@pytest.mark.parametrize(("place", "shape"), [(4, (48, 72)), (24, (64, 144)), (28, (64,)), (29, (64,))])
def test_a_parameter_of_another_size_is_refused(place, shape):
    x, _, parameters, settings = layer(BF16, **KINDS["qwen3"])
    parameters[place] = torch.zeros(shape, dtype=BF16, device=DEVICE)
    assert misfit(x, BF16, parameters, settings)
