"""Heads of 512, as Gemma 4's global layers have them."""

import pytest
import torch

from liger_patch import ops, reference
from liger_patch.engine.decoding import Decoding
from liger_patch.testing import targets
from liger_patch.testing.accuracy import assert_matches
from tests import calls
from tests.engine import layers
from tests.ops import test_decode_attention
from tests.ops.test_attention import check, documents, inputs
from tests.support import BF16, FP16, FP32, ON_GPU, tensor
from tests.test_other_gpus import compiling, each_target

SPILLS = {"attention_forward": 64, "attention_dq": 384, "attention_dkv": 384}  # bytes a thread, with Triton 3.9


@pytest.mark.parametrize(("size", "dtype"), [(512, BF16), (320, FP16)])
def test_both_passes_on_documents(size, dtype, launched):
    check(*inputs(heads=(2, 1), size=size, dtype=dtype), document_ids=documents())
    assert set(launched) >= {"attention_forward", "attention_dq", "attention_dkv"}


@pytest.mark.parametrize("splits", [1, 3])
def test_decoding(splits, launched):
    assert_matches(
        lambda *x: ops.decode_attention(*x, splits=splits),
        lambda *x: reference.attention(*x, 512**-0.5, False, None, None, None),
        *test_decode_attention.inputs(heads=(8, 1), size=512),
    )
    assert launched == ["decode_partials", "decode_merge"][:splits]


def test_the_fused_layer(nan_in_fresh_memory):
    layers.assert_matches_its_reference(*layers.layer(BF16, **layers.KINDS["gemma4"] | {"size": 512, "length": 9}))


def test_fp32_goes_to_torch(backend, launched):
    backend("auto" if ON_GPU else "interpret")
    check(*inputs(9, size=512, dtype=FP32))
    assert not launched


@pytest.mark.skipif(ON_GPU, reason="needs no GPU, and the machines without one run it")
@each_target
def test_a_layers_kernels_fit_and_spill_little(target):
    x, call = layers.layer(BF16, **layers.KINDS["gemma4"] | {"size": 512, "hidden": 256, "rank": 0})
    with compiling(target) as kernels:
        calls.both_passes(layers.output, x, call)
        state = layers.cache_for(x, call).state(0, tensor([5, 5]), prompt=False)
        with torch.no_grad():
            Decoding().run_layer(x[:, :1], call, state)
    assert {"attention_dkv", "decode_merge"} <= {kernel.name for kernel in kernels}
    for kernel in kernels if target == "sm_90" else ():
        assert targets.usage(kernel).spilled_bytes <= SPILLS.get(kernel.name, 0), kernel.name
