"""The rules that hold for all ops."""

import pytest
import torch

from liger_patch import ops
from tests import calls
from tests.support import BF16, DEVICE, FP32, ON_GPU, randint, randn, tensor

each_op = pytest.mark.parametrize("op", calls.ARGUMENTS)
NO_GRADIENT = ("decode_attention", "decode_attention_partials", "merge_attention", "rope_cached", "mla_rope_fp8")
each_differentiable = pytest.mark.parametrize("op", [op for op in calls.ARGUMENTS if op not in NO_GRADIENT])


def same_bits(first, second):
    return all(torch.equal(a.float(), b.float()) for a, b in zip(first, second, strict=True))


def total(outputs):
    return sum(x.sum() for x in outputs) if isinstance(outputs, tuple) else outputs.sum()


@each_differentiable
def test_an_expanded_upstream_gradient_and_a_second_backward(op):
    arguments = calls.ARGUMENTS[op](9, FP32)
    outputs, leaves = getattr(ops, op)(*arguments), [x for x in arguments if x.requires_grad]
    ones = [torch.ones_like(x) for x in (outputs if isinstance(outputs, tuple) else [outputs])]
    first, second = (torch.autograd.grad(total(outputs), leaves, retain_graph=True) for _ in range(2))
    assert same_bits(first, second)
    torch.testing.assert_close(first, torch.autograd.grad(outputs, leaves, ones))


@each_differentiable
def test_a_second_derivative_raises_rather_than_vanish(op):
    arguments = calls.ARGUMENTS[op](3, FP32)
    with pytest.raises(RuntimeError, match="create_graph=True"):
        torch.autograd.grad(total(getattr(ops, op)(*arguments)), arguments[0], create_graph=True)


@pytest.mark.parametrize("op", NO_GRADIENT)
def test_an_op_without_a_gradient_does_not_drop_one(op):
    first, *rest = calls.ARGUMENTS[op](3, FP32)
    with pytest.raises(ValueError, match="requires a gradient"):
        getattr(ops, op)(first.requires_grad_(), *rest)


@each_op
def test_nothing_to_do(op):
    results = calls.run(op, 0, FP32)
    assert not any(x.isnan().any() for x in results if x.dim())


@each_op
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_autocast_gives_torchs_dtypes(op, dtype, backend):
    arguments = calls.ARGUMENTS[op](5, dtype)
    with torch.autocast(DEVICE, BF16):
        ours = calls.both_passes(getattr(ops, op), *arguments)
        backend("torch")
        plain = calls.both_passes(getattr(ops, op), *arguments)
    assert [x.dtype for x in ours] == [x.dtype for x in plain]


@each_op
def test_a_non_tensor_an_integer_tensor_or_a_second_device_is_named(op):
    first, *rest = calls.ARGUMENTS[op](3, FP32)
    for wrong, message in ((first.tolist(), "is a list; expected a tensor"), (first.int(), "is torch.int32")):
        with pytest.raises(TypeError, match=f"{op}: .* {message}"):
            getattr(ops, op)(wrong, *rest)
    if rest:
        with pytest.raises(ValueError, match="expected one device"):
            getattr(ops, op)(first.to("meta"), *rest)


@each_op
def test_two_runs_give_the_same_bits(op):
    arguments = calls.ARGUMENTS[op](1500 if ON_GPU else 9, BF16)
    assert same_bits(*(calls.both_passes(getattr(ops, op), *arguments) for _ in range(2)))


@pytest.mark.gpu
@each_op
def test_the_same_bits_on_another_stream(op):
    arguments, stream = calls.ARGUMENTS[op](1500, BF16), torch.cuda.Stream()
    first = calls.both_passes(getattr(ops, op), *arguments)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**7)  # a launch on the default stream would now overtake these copies
        copies = [x.detach().clone().requires_grad_(x.requires_grad) for x in arguments]
        second = calls.both_passes(getattr(ops, op), *copies)
    stream.synchronize()
    assert same_bits(first, second)


def heads(count=2, length=3):
    return randn(1, count, length, 8, grad=False)


def flat():
    return randn(3, 16, grad=False), randn(3, 16, grad=False), randint(5, 3), randn(5, 8, grad=False)


MISTAKES = {
    r"weight has shape \[7\]; expected \[8\]": lambda: ops.rms_norm(randn(2, 8), randn(7)),
    "eps is -1": lambda: ops.rms_norm(randn(2, 8), None, -1),
    "up has shape": lambda: ops.swiglu(randn(2, 8), randn(1, 8)),
    "approximate is 'fast'": lambda: ops.geglu(randn(8), randn(8), approximate="fast"),
    "dim is 2": lambda: ops.sparsemax(randn(2, 8), 2),
    "dt_bias has shape": lambda: ops.softplus_gate(randn(2, 8), randn(8), randn(2)),
    "cos has batch 2": lambda: ops.rope(heads(), heads(), randn(2, 3, 8), randn(2, 3, 8)),
    "cos has 7 columns": lambda: ops.rope(heads(), heads(), randn(1, 3, 7), randn(1, 3, 7)),
    "3 query heads cannot be grouped over 2": lambda: ops.attention(heads(3), heads(), heads()),
    "expected one dtype": lambda: ops.attention(heads(), heads().half(), heads()),
    "window is 0": lambda: ops.attention(heads(), heads(), heads(), window=0),
    "sinks has shape": lambda: ops.attention(heads(), heads(), heads(), sinks=randn(3)),
    "padding_mask is torch.float32": lambda: ops.attention(heads(), heads(), heads(), padding_mask=randn(1, 3)),
    "q holds 3 queries": lambda: ops.decode_attention(heads(), heads(), heads()),
    "softcap is 0": lambda: ops.decode_attention(heads(2, 1), heads(), heads(), softcap=0),
    "softcap is inf": lambda: ops.decode_attention(heads(2, 1), heads(), heads(), softcap=torch.inf),
    "softcap is nan": lambda: ops.decode_attention(heads(2, 1), heads(), heads(), softcap=torch.nan),
    "splits is 0": lambda: ops.decode_attention(heads(2, 1), heads(), heads(), splits=0),
    "position is 3": lambda: ops.decode_attention(heads(2, 1), heads(), heads(), position=3),
    "labels has shape": lambda: ops.cross_entropy(randn(2, 8), tensor([1])),
    "reduction is 'avg'": lambda: ops.cross_entropy(randn(1, 8), tensor([1]), reduction="avg"),
    "label_smoothing is 2": lambda: ops.cross_entropy(randn(1, 8), tensor([1]), label_smoothing=2),
    "ignore_index is a NoneType": lambda: ops.cross_entropy(randn(1, 8), tensor([1]), ignore_index=None),
    "ignore_index is 9223372036854775808": lambda: ops.cross_entropy(randn(1, 8), tensor([1]), ignore_index=2**63),
    "num_items_in_batch is a str": lambda: ops.cross_entropy(randn(1, 8), tensor([1]), num_items_in_batch="3"),
    "k_scale is a NoneType": lambda: ops.rope_cached(*flat(), head_size=8, k_scale=None),
    "dim is a NoneType": lambda: ops.softmax(randn(2, 8), None),
    "expected one number": lambda: ops.cross_entropy(randn(1, 8), tensor([1]), num_items_in_batch=tensor([1, 2])),
    "belongs to 'mean'": lambda: ops.cross_entropy(randn(1, 8), tensor([1]), reduction="sum", num_items_in_batch=3),
    "weight is torch.float16": lambda: ops.linear_cross_entropy(randn(1, 8), randn(4, 8).half(), tensor([1])),
    "or a head_size": lambda: ops.rope_cached(*flat()),
    "takes slots and k_cache": lambda: ops.rope_cached(*flat(), head_size=8, slots=randint(2, 3)),
    "is expanded": lambda: ops.rope_cached(*flat(), head_size=8, out=[flat()[0][:1].expand(3, 16)] * 2),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_bad_argument_is_named_before_any_launch(message, launched):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()
    assert not launched
