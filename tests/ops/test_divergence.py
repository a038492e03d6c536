import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from liger_patch import ops
from liger_patch.testing.accuracy import assert_accurate, assert_matches
from tests.calls import both_passes
from tests.ops.test_losses import Products, labels_for
from tests.support import BF16, DEVICE, FP16, FP32, each_dtype, randn, tensor

each_kind = pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
WIDE = 20_001  # more than two of the kernel's blocks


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
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_bad_argument_is_named_before_any_launch(message, launched):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message](heads(3))
    assert not launched
