import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from liger_patch import ops
from liger_patch.ops import _head_chunks as chunking
from liger_patch.ops.internal import logprob_divergence
from liger_patch.reference import divergence as reference
from liger_patch.testing import targets
from liger_patch.testing.accuracy import assert_accurate, assert_matches
from liger_patch.transformers._divergences import LigerFusedLinearJSD, LigerJSD, LigerKLDIVLoss
from tests.calls import both_passes
from tests.ops.test_losses import Products, labels_for
from tests.support import BF16, DEVICE, FP16, FP32, ON_GPU, each_dtype, each_layout, laid_out, randn, tensor
from tests.test_other_gpus import compiling, each_target

each_kind = pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
WIDE = 20_001  # more than two of the kernel's blocks


@pytest.fixture(params=["kernel", "plain torch"])
def either(request, backend, launched, monkeypatch):
    monkeypatch.setattr(chunking, "CHUNK_ROWS", 8)
    if request.param != "kernel":
        backend("torch")
    yield
    assert bool(launched) == (request.param == "kernel")


def heads(*shape, classes=301, dtype=FP32):
    """A student's hidden states and weight, then a wider teacher's."""
    return [
        tensor
        for width, grad in ((16, True), (24, False))
        for tensor in (
            randn(*shape, width, dtype=dtype, grad=grad),
            randn(classes, width, dtype=dtype, scale=0.4, grad=grad),
        )
    ]


def textbook(log_q, log_p, beta):
    """Each token's divergence from torch's own KL, for finite logs."""
    kl = partial(F.kl_div, reduction="none", log_target=True)
    if beta in (0, 1):
        return (kl(log_p, log_q) if beta else kl(log_q, log_p)).sum(-1)
    log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log(1 - beta))
    return (beta * kl(log_m, log_p) + (1 - beta) * kl(log_m, log_q)).sum(-1)


def logs(hidden, weight, bias=None, softcap=None, temperature=1.0):
    logits = F.linear(hidden, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, FP32))
    return ((softcap * torch.tanh(logits / softcap) if softcap else logits) / temperature).log_softmax(-1)


def unfused(hidden, weight, teacher_hidden, teacher_weight, beta=0.0):
    return textbook(logs(hidden, weight), logs(teacher_hidden, teacher_weight), beta)


@each_dtype
@each_kind
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_with_every_option(reduction, beta, dtype, either):
    labels = labels_for(2, 10, classes=301, ignore_index=7)
    options = {"beta": beta, "temperature": 2.0, "softcap": 3.0, "teacher_softcap": 5.0, "ignore_index": 7}

    def ours(*given):
        biases = {"bias": given[4], "teacher_bias": given[5]}
        return ops.linear_divergence(*given[:4], labels, **biases, **options, reduction=reduction)

    def plain(*given):
        losses = textbook(logs(*given[:2], given[4], 3.0, 2.0), logs(*given[2:4], given[5], 5.0, 2.0), beta)
        return losses[labels != 7].mean() if reduction == "mean" else losses * (labels != 7)

    assert_matches(
        ours, plain, *heads(2, 10, dtype=dtype), randn(301, dtype=dtype), randn(301, dtype=dtype, grad=False)
    )


@each_kind
@pytest.mark.parametrize("offset", [0, 1e4])
def test_a_vocabulary_of_several_blocks_whose_maxima_rise(offset, beta):
    """An offset between the two models' logits means nothing, and must cost no digits."""
    rising = torch.linspace(0, 9, WIDE, device=DEVICE)

    def ours(*given):
        return ops.linear_divergence(*given[:4], bias=given[4], teacher_bias=given[5], beta=beta, reduction="none")

    def plain(*given):
        return textbook(logs(*given[:2], given[4]), logs(*given[2:4], given[5]), beta)

    exact_products = [(x.detach() * 4).round().div(4).requires_grad_(x.requires_grad) for x in heads(9, classes=WIDE)]
    assert_matches(ours, plain, *exact_products, rising.round(), (rising / 2).round() + offset)


@each_kind
@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(FP32).min])
def test_classes_that_both_models_mask_out_are_as_if_absent(mask, beta, either):
    def ours(*given):
        bias = given[0].new_zeros(WIDE)
        bias[:-500] = mask
        return ops.linear_divergence(*given, bias=bias, teacher_bias=bias, beta=beta, temperature=0.5, reduction="none")

    def plain(hidden, weight, teacher_hidden, teacher_weight):
        return unfused(2 * hidden, weight[-500:], 2 * teacher_hidden, teacher_weight[-500:], beta)

    assert_matches(ours, plain, *heads(9, classes=WIDE))


@pytest.mark.parametrize(
    ("beta", "student", "teacher", "loss", "gradient"),
    [
        (0.0, [0, 0], [0, -math.inf], math.log(2), [-0.5, 0.5]),
        (0.0, [0, -math.inf], [0, 0], math.inf, [0.5, -0.5]),
        (1.0, [0, -math.inf], [0, 0], math.log(2), [0.0, 0.0]),
        (0.5, [0, -math.inf], [-math.inf, 0], math.log(2), [0.0, 0.0]),
        (0.5, [0, 0], [0, -math.inf], 0.75 * math.log(4 / 3), [-math.log(3) / 8, math.log(3) / 8]),
    ],
)
def test_a_class_that_one_model_masks_out(beta, student, teacher, loss, gradient, either):
    bias, zeros = tensor(student, FP32).requires_grad_(), [tensor([[0.0]] * rows) for rows in (1, 2)]
    results = ops.linear_divergence(*zeros * 2, bias=bias, teacher_bias=tensor(teacher, FP32), beta=beta)
    results.backward()
    assert results.item() == pytest.approx(loss) and bias.grad.tolist() == pytest.approx(gradient, abs=1e-6)


@each_kind
@pytest.mark.parametrize("spoiled", [0, 2])
def test_a_nan_shows_unless_its_token_is_ignored(spoiled, beta, either):
    given = heads(3)
    given[spoiled].data[1] = math.nan
    assert ops.linear_divergence(*given, beta=beta, reduction="none").isnan().tolist() == [False, True, False]
    assert all(x.isfinite().all() for x in both_passes(ops.linear_divergence, *given, tensor([0, -100, 0]), beta=beta))


@each_kind
def test_a_student_equal_to_its_teacher_stays_there(beta, either):
    student = heads(9, dtype=BF16)[:2]
    loss = ops.linear_divergence(*student, *student, beta=beta)
    assert abs(loss) < 1e-6 and all(x.abs().max() < 1e-6 for x in torch.autograd.grad(loss, student))


def test_the_teacher_gets_no_gradient(either):
    given = [x.requires_grad_() for x in heads(5)]
    ops.linear_divergence(*given).backward()
    assert [x.grad is None for x in given] == [False, False, True, True]


@pytest.mark.parametrize("count", [None, 37])
def test_with_no_label_at_all_the_gradients_are_zero(count, launched):
    given = heads(4)
    (loss := ops.linear_divergence(*given, tensor([-100] * 4), num_items_in_batch=count)).backward()
    assert loss.isnan() if count is None else loss == 0
    assert not given[0].grad.any() and not given[1].grad.any() and "divergence_rows" not in launched


def test_a_loss_per_token_takes_a_second_backward(either):
    given = heads(9)
    loss = ops.linear_divergence(*given, beta=0.5, reduction="none").square().sum()
    first, second = (torch.autograd.grad(loss, given[:2], retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second)) and first[0].any()


@each_kind
def test_fp16_gradients_of_a_large_vocabulary_do_not_underflow(beta):
    given = [x.detach().mul(0.5).requires_grad_(x.requires_grad) for x in heads(16, classes=40000, dtype=FP16)]
    exact = [x.detach().double().requires_grad_(x.requires_grad) for x in given]
    (4096 * ops.linear_divergence(*given, beta=beta)).backward()
    (4096 * unfused(*exact, beta).mean()).backward()
    assert (given[1].grad - exact[1].grad).norm() < 0.002 * exact[1].grad.norm()


def test_fp16_holds_the_gradient_of_a_large_reverse_kl(either):
    bias, zeros = tensor([0, 0], FP16).requires_grad_(), [tensor([[0]] * rows, FP16) for rows in (1, 2)]
    ops.linear_divergence(
        *zeros * 2, bias=bias, teacher_bias=tensor([0, -200], FP16), beta=1, temperature=0.1
    ).backward()
    assert bias.grad.tolist() == [-5000, 5000]


def test_autocast_with_an_fp32_student_and_a_bf16_teacher(either):
    given = heads(20)[:2] + heads(20, dtype=BF16)[2:]
    exact = [x.detach().double().requires_grad_(x.requires_grad) for x in given]
    with torch.autocast(DEVICE, BF16):
        losses = ops.linear_divergence(*given), unfused(*given).mean()
    gradients = [torch.autograd.grad(loss, given[:2]) for loss in losses]
    for triple in zip(*gradients, torch.autograd.grad(unfused(*exact).mean(), exact[:2]), strict=True):
        assert triple[0].dtype == FP32
        assert_accurate(*triple)


def test_no_work_for_unlabelled_rows_a_frozen_head_or_evaluation(either):
    given, labels = heads(40, classes=50), tensor([-100] * 35 + [1] * 5)
    given[1].requires_grad_(False)
    with Products() as products:
        ops.linear_divergence(*given, labels).backward()
        with torch.no_grad():
            ops.linear_divergence(*given, labels)
    assert products.shapes == [(5, 50), (5, 50), (5, 16), (5, 50), (5, 50)]


def test_neither_models_logits_exist_all_at_once(either):
    given = heads(80, classes=640)
    with Products() as products:
        ops.linear_divergence(*given, beta=0.5).backward()
    assert products.largest <= given[3].numel() < 80 * 640


MISTAKES = {
    "beta is 1.5": lambda given: ops.linear_divergence(*given, beta=1.5),
    "temperature is 0": lambda given: ops.linear_divergence(*given, temperature=0),
    "teacher_softcap is -1": lambda given: ops.linear_divergence(*given, teacher_softcap=-1),
    r"teacher_hidden has shape \[2, 24\]": lambda given: ops.linear_divergence(*given[:2], given[2][:2], given[3]),
    r"teacher_weight has shape \[9, 24\]; expected \[301": lambda given: ops.linear_divergence(
        *given[:3], given[3][:9]
    ),
    "the teacher: weight is torch.float16": lambda given: ops.linear_divergence(*given[:3], given[3].half()),
    "labels has shape": lambda given: ops.linear_divergence(*given, tensor([0])),
    "LigerJSD: beta is 2": lambda given: LigerJSD(2)(given[0], given[0]),
    "LigerJSD: the target has shape": lambda given: LigerJSD()(given[0], given[2]),
    "the target is on meta": lambda given: LigerKLDIVLoss()(given[0], given[0].to("meta")),
    "reduction is 'avg'": lambda given: LigerKLDIVLoss(reduction="avg")(given[0], given[0]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_bad_argument_is_named_before_any_launch(message, launched):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message](heads(3))
    assert not launched


def logprobs(*shape, dtype=FP32):
    """The student's and the teacher's."""
    return [randn(*shape, scale=2, grad=False).log_softmax(-1).to(dtype).requires_grad_(grad) for grad in (True, False)]


def wide(x):
    return x.to(torch.promote_types(x.dtype, FP32))


@each_dtype
@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("log_target", [False, True])
@pytest.mark.parametrize("reduction", ["batchmean", "mean", "sum", "none"])
def test_ligers_kl_is_torchs(reduction, log_target, dtype, launched):
    (log_q, log_p), options = logprobs(2, 3, 4099, dtype=dtype), {"reduction": reduction, "log_target": log_target}
    target = log_p if log_target else log_p.exp() * (log_p > -9)
    assert_matches(LigerKLDIVLoss(**options), lambda x, y: F.kl_div(wide(x), wide(y), **options), log_q, target)
    assert launched == ["logprob_divergence_forward", "logprob_divergence_backward"]


def test_ligers_kl_takes_the_log_of_no_less_than_eps(either):
    loss = LigerKLDIVLoss(0.5, reduction="none")(tensor([[-1.0, -1.0, -math.inf]]), tensor([[0.25, 0.75, 0.0]]))
    assert loss[0].tolist() == pytest.approx([0.25 * (math.log(0.5) + 1), 0.75 * (math.log(0.75) + 1), 0], rel=1e-5)


@each_dtype
@each_kind
def test_ligers_jsd(beta, dtype, either):
    def plain(log_q, log_p):
        return textbook(wide(log_q), wide(log_p), beta)[labels != 7].mean().to(log_q.dtype)

    labels = labels_for(9, classes=50, ignore_index=7)
    assert_matches(partial(LigerJSD(beta, 7), shift_labels=labels), plain, *logprobs(9, 4099, dtype=dtype))


@each_kind
@each_layout
def test_strided_masked_and_ignored_log_probabilities(layout, beta):
    log_q, log_p = logprobs(5, 70)
    for x in (log_q.data, log_p):
        x[:, :9], x[:, 9], x[1] = -math.inf, -200, math.nan
    labels = tensor([0, -100, 0, 0, 0])
    ours = partial(logprob_divergence, "test", labels=labels, beta=beta, summed=False)
    plain = partial(reference.logprob_divergence, counted=labels == 0, summed=False, beta=beta)
    assert all(x.isfinite().all() for x in both_passes(plain, log_q, log_p))
    assert_matches(ours, plain, *laid_out(layout, log_q, log_p))


def test_ligers_fused_jsd(either):
    def plain(hidden, weight, teacher_hidden, teacher_weight):
        return unfused(hidden / 2, weight, teacher_hidden / 2, teacher_weight, 0.1)[labels != 7].mean()

    labels = labels_for(20, classes=301, ignore_index=7)
    assert_matches(partial(LigerFusedLinearJSD(0.1, 7, 2.0), shift_labels=labels), plain, *heads(20))


def test_ligers_losses_are_zero_without_a_label():
    for loss, given in ((LigerJSD(), logprobs(3, 50)), (LigerFusedLinearJSD(), heads(3))):
        (value := loss(*given, tensor([-100] * 3))).backward()
        assert value == 0 and not given[0].grad.any()


def test_ligers_losses_compile_as_one_graph():
    for loss, given in ((LigerKLDIVLoss(log_target=True), logprobs(3, 50)), (LigerFusedLinearJSD(), [*heads(3), None])):
        compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(both_passes(compiled, *given), both_passes(loss, *given))


@pytest.mark.skipif(ON_GPU, reason="needs no GPU, and the machines without one run it")
@each_target
@each_kind
def test_a_real_vocabulary_fits(beta, target):
    with compiling(target) as kernels:
        for rows in (2, 3):
            both_passes(ops.linear_divergence, *heads(rows, classes=128256, dtype=BF16), beta=beta)
            both_passes(LigerJSD(beta), *logprobs(rows, 128256, dtype=BF16), tensor([0] * rows))
    assert len(kernels) == 4  # with the one that scales the gradients
    for kernel in kernels if target == "sm_90" else ():
        assert targets.usage(kernel).spilled_bytes == 0 and targets.usage(kernel).wide_loads, kernel.name
