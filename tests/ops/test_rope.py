from functools import partial

import pytest
import torch
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama

from liger_patch import ops, reference
from liger_patch.testing.accuracy import assert_matches
from tests.support import BF16, FP32, each_dtype, each_layout, laid_out, randn

each_pairing = pytest.mark.parametrize("interleaved", [False, True])


def inputs(q_heads=4, k_heads=2, size=16, rotary=16, angle_batch=1, dtype=FP32):
    q, k = (
        randn(2, 11, heads, size, dtype=dtype).transpose(1, 2).detach().requires_grad_() for heads in (q_heads, k_heads)
    )
    return q, k, *(randn(angle_batch, 11, rotary, dtype=dtype, grad=False) for _ in "cs")


@each_dtype
@each_pairing
@pytest.mark.parametrize("shape", [(32, 8, 128, 128, 1), (9, 3, 96, 96, 2), (3, 1, 80, 20, 2), (1, 1, 7, 2, 1)])
def test_values_and_gradients(shape, interleaved, dtype, launched):
    functions = (partial(f, interleaved=interleaved) for f in (ops.rope, reference.rope))
    assert_matches(*functions, *inputs(*shape, dtype))
    assert launched == ["rope_rotate"] * 2


@pytest.mark.parametrize(("source", "interleaved"), [(modeling_llama, False), (modeling_cohere, True)])
def test_the_reference_is_transformers_function(source, interleaved):
    arguments = inputs()
    torch.testing.assert_close(reference.rope(*arguments, interleaved), source.apply_rotary_pos_emb(*arguments))


@each_layout
def test_strided_inputs(layout):
    assert_matches(ops.rope, reference.rope, *laid_out(layout, *inputs(angle_batch=2)))


def test_fp32_angles_promote_bf16_heads_as_under_autocast():
    assert_matches(ops.rope, reference.rope, *inputs(dtype=BF16)[:2], *inputs()[2:])


def test_an_unused_or_frozen_side_gets_no_gradient():
    q, k, cos, sin = inputs()
    ops.rope(q, k, cos, sin)[0].sum().backward()
    assert q.grad is not None and k.grad is None
    assert [x.requires_grad for x in ops.rope(q.detach(), k, cos, sin)] == [False, True]


def test_trained_angles_get_their_gradient_from_the_reference(backend, launched):
    backend("auto")
    q, k, cos, sin = inputs()
    assert_matches(ops.rope, reference.rope, q, k, cos.requires_grad_(), sin.requires_grad_())
    assert not launched
