import math

import pytest
import torch
import torch.nn.functional as F

from liger_patch import ops, reference
from liger_patch.ops import _head_chunks as chunking
from liger_patch.testing import targets
from liger_patch.testing.accuracy import assert_accurate, assert_matches
from tests.ops.test_losses import Products, labels_for
from tests.support import BF16, DEVICE, FP16, FP32, ON_GPU, each_dtype, each_layout, laid_out, randint, randn, tensor
from tests.test_other_gpus import compiling

EVERYTHING = {"temperature": 0.7, "softcap": 3.0, "return_entropy": True, "return_argmax": True}


@pytest.fixture(params=["kernel", "plain torch"])
def either(request, backend, launched, monkeypatch):
    monkeypatch.setattr(chunking, "CHUNK_ROWS", 8)
    if request.param != "kernel":
        backend("torch")
    yield
    assert ("logprobs_rows" in launched) == (request.param == "kernel")


def unfused(hidden, weight, bias, labels, return_entropy=False, **settings):
    results = reference.token_logprobs(
        hidden.flatten(0, -2), weight, bias, labels.flatten(), entropy=return_entropy, **settings
    )
    return tuple(x.view(labels.shape) for x in results if x is not None)


def check(hidden, weight, bias, labels, **options):
    assert_matches(
        lambda h, w, b: ops.token_logprobs(h, w, labels, bias=b, **options),
        lambda h, w, b: unfused(h, w, b, labels, **options),
        *(hidden, weight, bias),
    )


def of_logits(logits, labels, **options):
    """The op on exactly these logits."""
    return ops.token_logprobs(torch.eye(len(logits), device=DEVICE), logits.T, labels, **options)


@each_dtype
@pytest.mark.parametrize(
    "options",
    [{}, {"return_entropy": True}, {"return_entropy": True, "temperature": 0.7, "softcap": 3.0, "ignore_index": 3}],
    ids=["plain", "entropy", "everything"],
)
def test_token_logprobs(options, dtype, either):
    labels = labels_for(2, 10, classes=301, ignore_index=options.get("ignore_index", -100))
    hidden, weight = randn(2, 10, 32, dtype=dtype), randn(301, 32, dtype=dtype, scale=0.3)
    check(hidden, weight, randn(301, dtype=dtype) if options else None, labels, **options)


def test_it_is_torchs_categorical_with_the_cap_before_the_temperature(either):
    logits, labels = randn(5, 50, scale=3), randint(50, 5)
    policy = torch.distributions.Categorical(logits=3 * torch.tanh(logits / 3) / 0.7)
    expected = policy.log_prob(labels), policy.entropy(), logits.argmax(1)
    torch.testing.assert_close(of_logits(logits, labels.int(), **EVERYTHING), expected)
    torch.testing.assert_close(of_logits(logits, labels), -F.cross_entropy(logits, labels, reduction="none"))


@pytest.mark.parametrize("temperature", [0.5, 2.0])
def test_rows_of_many_blocks_with_masked_classes_and_huge_logits(temperature, either):
    # The logits are exact and only the bias trains, so that no matmul's rounding counts against the kernel.
    hidden, weight = (randint(5, rows, 8).float() - 2 for rows in (3, 40001))
    bias = torch.arange(40001, device=DEVICE) // 8000 + 1e4  # the top moves from block to block
    bias[:17000] = bias[-1] = -math.inf
    labels = tensor([39999, 17000, 25000])
    check(hidden, weight / 4, bias.requires_grad_(), labels, temperature=temperature, return_entropy=True)


@pytest.mark.parametrize("softcap", [None, 1.0])
def test_the_argmax_is_the_first_of_the_highest_logits(softcap, either):
    logits = torch.full((4, 40001), -30.0, device=DEVICE)  # below the zeros that fill the last block
    logits[0, [20000, 20001, 39000]], logits[1, 40000] = 5, -20
    logits[2, 7], logits[2, 30000] = 50, 60  # one value under the cap
    _, argmax = of_logits(logits, randint(9, 4), softcap=softcap, return_argmax=True)
    assert argmax.tolist() == [20000, 40000, 30000, 0] and argmax.dtype == torch.int64


def test_a_nan_logit_spoils_its_row_and_no_other(either):
    hidden, weight = randn(3, 8, grad=False), randn(50, 8)
    hidden[1, 0] = math.nan
    logprobs, entropy, argmax = ops.token_logprobs(hidden, weight, randint(50, 3), **EVERYTHING)
    assert logprobs.isnan().tolist() == entropy.isnan().tolist() == [False, True, False] and 0 <= argmax[1] < 50


@each_layout
def test_strided_inputs(layout):
    check(*laid_out(layout, randn(9, 16), randn(50, 16)), None, labels_for(18, classes=50)[::2], return_entropy=True)


@pytest.mark.parametrize("trained", range(3))
def test_any_one_input_may_be_the_only_one_that_trains(trained, either):
    tensors = [randn(*shape, grad=i == trained) for i, shape in enumerate([(12, 16), (50, 16), (50,)])]
    check(*tensors, labels_for(12, classes=50), return_entropy=True)


@pytest.mark.parametrize("used", range(2))
def test_either_output_may_be_the_only_one_in_the_loss(used, either):
    labels = labels_for(9, classes=50)
    assert_matches(
        lambda h, w: ops.token_logprobs(h, w, labels, return_entropy=True)[used],
        lambda h, w: unfused(h, w, None, labels, return_entropy=True)[used],
        *(randn(9, 16), randn(50, 16, scale=0.3)),
    )


def test_nothing_comes_from_an_ignored_row_or_goes_back_through_it(either):
    hidden, weight, labels = randn(3, 16, grad=False), randn(50, 16), tensor([1, -100, 2])
    hidden[1] = math.nan
    results = ops.token_logprobs(hidden.requires_grad_(), weight, labels, **EVERYTHING)
    assert [x[1].item() for x in results] == [0, 0, -1]
    ours = torch.autograd.grad(results[:2], (hidden, weight), [tensor([1, math.nan, 1])] * 2)
    alone = ops.token_logprobs(hidden[::2], weight, labels[::2], **EVERYTHING)
    torch.testing.assert_close(ours, torch.autograd.grad(sum(alone[:2]).sum(), (hidden, weight)))


@pytest.mark.parametrize(("label", "factor"), [(-100, 1), (1, 0)])
def test_with_no_label_or_no_advantage_the_gradients_are_zero(label, factor):
    hidden, weight = randn(4, 16), randn(50, 16)
    (factor * sum(ops.token_logprobs(hidden, weight, tensor([label] * 4), **EVERYTHING)[:2])).sum().backward()
    assert not hidden.grad.any() and not weight.grad.any()


@pytest.mark.parametrize("output", range(2), ids=["logprobs", "entropy"])
def test_fp16_gradients_of_a_large_vocabulary_do_not_underflow(output, launched):
    # Each logit's gradient is about 1e-8 or less, which fp16 cannot hold; the weight's is 1e-5 or more.
    hidden, weight = randn(8, 16, dtype=FP16, scale=2000), randn(40000, 16, dtype=FP16, scale=5e-5)
    labels, exact = randint(40000, 8), weight.detach().double().requires_grad_()
    (ops.token_logprobs(hidden, weight, labels, return_entropy=True)[output].sum() / 2048).backward()
    (unfused(hidden.double(), exact, None, labels, return_entropy=True)[output].sum() / 2048).backward()
    unlabelled = torch.ones(40000, dtype=torch.bool, device=DEVICE).index_fill(0, labels, False)
    assert (weight.grad - exact.grad)[unlabelled].norm() < 0.002 * exact.grad[unlabelled].norm()
    assert launched.count("logprobs_rows") == 2


def test_a_low_temperature_does_not_overflow_fp16(either):
    hidden, weight = randn(9, 16, dtype=FP16, scale=0.05), randn(50, 16, dtype=FP16, scale=0.05)
    check(hidden, weight, None, randint(50, 9), temperature=0.005, return_entropy=True)


def test_autocast_gives_fp32_weights_an_fp32_gradient(either):
    hidden, weight, labels = randn(20, 16), randn(50, 16), randint(50, 20)
    wide = [t.detach().double().requires_grad_() for t in (hidden, weight)]
    with torch.autocast(DEVICE, BF16):
        ours = ops.token_logprobs(hidden, weight, labels, return_entropy=True)
        plain = unfused(hidden, weight, None, labels, return_entropy=True)
    runs = (ours, (hidden, weight)), (plain, (hidden, weight)), (unfused(*wide, None, labels, True), wide)
    for triple in zip(*((*out, *torch.autograd.grad(sum(out).sum(), leaves)) for out, leaves in runs), strict=True):
        assert triple[0].dtype == FP32
        assert_accurate(*triple)


def test_no_work_for_ignored_rows_or_a_frozen_head(either):
    hidden, weight, labels = randn(40, 16), randn(50, 16, grad=False), tensor([-100] * 35 + [1] * 5)
    with Products() as products:
        ops.token_logprobs(hidden, weight, labels).sum().backward()
    assert products.shapes == [(5, 50), (5, 50), (5, 16)]


def test_the_logits_never_exist_all_at_once(either):
    hidden, weight, labels = randn(24, 4), randn(640, 4), randint(640, 24)
    with Products() as products:
        sum(ops.token_logprobs(hidden, weight, labels, **EVERYTHING)[:2]).sum().backward()
    assert products.largest == 8 * 640


@pytest.mark.parametrize("label", [40, -1])
def test_a_label_outside_the_vocabulary_raises(label):
    with pytest.raises(IndexError, match=f"token_logprobs: labels holds {label}; expected 0 to 39"):
        ops.token_logprobs(randn(2, 8), randn(40, 8), tensor([0, label]))


MISTAKES = {
    "temperature is 0": lambda: {"temperature": 0},
    "temperature is inf": lambda: {"temperature": math.inf},
    "temperature is a NoneType": lambda: {"temperature": None},
    "softcap is -1": lambda: {"softcap": -1},
    "ignore_index is a float": lambda: {"ignore_index": 1.5},
    "labels has shape": lambda: {"labels": randint(4, 3)},
    "bias has shape": lambda: {"bias": randn(5)},
    "weight is torch.float16": lambda: {"weight": randn(4, 8, dtype=FP16)},
    "at least one class": lambda: {"weight": randn(0, 8)},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_bad_argument_is_named_before_any_launch(message, launched):
    arguments = {"hidden": randn(2, 8), "weight": randn(4, 8), "labels": randint(4, 2)}
    with pytest.raises((TypeError, ValueError), match=f"token_logprobs: .*{message}"):
        ops.token_logprobs(**arguments | MISTAKES[message]())
    assert not launched


def with_every_option(function, rows, classes):
    torch.manual_seed(0)
    leaves = [randn(*shape, dtype=BF16, scale=0.5) for shape in ((rows, 16), (classes, 16), (classes,))]
    results = function(*leaves[:2], labels_for(rows, classes=classes), bias=leaves[2], **EVERYTHING)
    return *results, *torch.autograd.grad(sum(results[:2]).sum(), leaves)


def test_every_option_compiles_as_one_graph():
    torch.compiler.reset()
    compiled = torch.compile(ops.token_logprobs, fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    torch.testing.assert_close(*(with_every_option(function, 12, 50) for function in (compiled, ops.token_logprobs)))


@pytest.mark.skipif(ON_GPU, reason="needs no GPU, and the machines without one run it")
def test_every_option_fits_an_h100_at_a_real_vocabulary():
    with compiling("sm_90") as kernels:
        with_every_option(ops.token_logprobs, 4, 128256)
    for usage in map(targets.usage, kernels):
        assert usage.spilled_bytes == 0 and usage.wide_loads
