import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from liger_patch import ops
from liger_patch.ops.internal import logprob_divergence
from liger_patch.reference import divergence as reference
from liger_patch.testing import targets
from liger_patch.testing.accuracy import assert_matches
from liger_patch.transformers import LigerFusedLinearJSD, LigerJSD, LigerKLDIVLoss
from tests.calls import both_passes
from tests.ops.test_divergence import each_kind, heads, textbook, unfused
from tests.ops.test_losses import labels_for
from tests.support import BF16, FP32, ON_GPU, each_dtype, each_layout, laid_out, randint, randn, tensor
from tests.test_other_gpus import compiling, each_target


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


MISTAKES = {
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


@pytest.mark.parametrize("loss", ["linear", "kl", "jsd"])
def test_a_teacher_that_ran_under_inference_mode(loss, either):
    function, (*students, teacher) = {
        "linear": (lambda h, w, t: ops.linear_divergence(h, w, t, w, randint(9, 5), reduction="none"), [
            randn(5, 16), randn(9, 16), randn(5, 16, grad=False)
        ]),
        "kl": (LigerKLDIVLoss(log_target=True), logprobs(5, 9)),
        "jsd": (LigerJSD(), logprobs(5, 9)),
    }[loss]  # fmt: skip
    with torch.inference_mode():
        inferred = teacher.clone()
    ours, expected = (torch.autograd.grad(function(*students, x).sum(), students) for x in (inferred, teacher))
    assert all(map(torch.equal, ours, expected)) and expected[0].any()
