"""Class weights, and what the losses return beside the loss."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from liger_patch import ops, reference, registry
from liger_patch.testing.accuracy import assert_matches
from tests.calls import both_passes
from tests.ops.test_losses import each_reduction, labels_for
from tests.support import BF16, DEVICE, FP16, FP32, each_dtype, randint, randn, tensor

EVERYTHING = {"softcap": 30.0, "label_smoothing": 0.1, "z_loss": 0.01, "ignore_index": 3}
ALL_RESULTS = {"return_z_loss": True, "return_token_accuracy": True, "return_predicted_tokens": True}
each_setting = pytest.mark.parametrize("settings", [{}, EVERYTHING], ids=["plain", "everything"])
on_either = pytest.mark.usefixtures("either")


def weights_for(classes):
    return 3 * torch.rand(2 * classes, device=DEVICE)[::2]


def torchs(logits, labels, class_weight=None, softcap=None, z_loss=0.0, reduction="mean", ignore_index=-100, **rest):
    """The loss and its z-loss, from torch's own weighted loss."""
    logits = logits.to(torch.promote_types(logits.dtype, FP32))
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    weight = None if class_weight is None else class_weight.to(logits.dtype)
    loss = F.cross_entropy(logits, labels, weight, reduction=reduction, ignore_index=ignore_index, **rest)
    counted = labels != ignore_index
    z = z_loss * logits.logsumexp(-1).square() * counted
    z = {"none": z, "sum": z.sum(), "mean": z.sum() / counted.sum()}[reduction]
    return loss + z, z.detach()


@each_dtype
@each_setting
@pytest.mark.parametrize(("classes", "reduction"), [(50, "mean"), (50, "sum"), (40001, "none")])
def test_class_weights_and_the_z_loss(classes, reduction, settings, dtype, launched):
    labels = labels_for(7, classes=classes, ignore_index=settings.get("ignore_index", -100))
    options = settings | {"class_weight": weights_for(classes), "reduction": reduction}
    ours = partial(ops.cross_entropy, return_z_loss=True, **options)
    assert_matches(ours, partial(torchs, **options), randn(7, classes, dtype=dtype, scale=3), labels)
    assert launched == ["cross_entropy_forward", "cross_entropy_backward"]


@on_either
@each_dtype
@each_setting
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_class_weights_and_the_z_loss_with_the_head(reduction, settings, dtype):
    labels = labels_for(40, classes=301, ignore_index=settings.get("ignore_index", -100))
    options = settings | {"class_weight": weights_for(301), "reduction": reduction}
    assert_matches(
        lambda h, w, b: ops.linear_cross_entropy(h, w, labels, bias=b, return_z_loss=True, **options),
        lambda h, w, b: torchs(F.linear(h, w, b), labels, **options),
        *(randn(40, 32, dtype=dtype), randn(301, 32, dtype=dtype, scale=0.3), randn(301, dtype=dtype)),
    )


@each_reduction
def test_the_reference_takes_class_weights_as_torch_does(reduction, backend):
    backend("torch")
    options = EVERYTHING | {"class_weight": weights_for(50), "reduction": reduction}
    ours = partial(ops.cross_entropy, return_z_loss=True, **options)
    assert_matches(ours, partial(torchs, **options), randn(9, 50), labels_for(9, classes=50, ignore_index=3))


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("size", [1e-6, 200.0])
def test_class_weights_of_any_size_stay_within_fp16(size, reduction):
    labels, options = randint(50, 6), {"class_weight": size * weights_for(50), "reduction": reduction}
    assert_matches(
        lambda h, w: ops.linear_cross_entropy(h, w, labels, **options) / size,
        lambda h, w: torchs(F.linear(h, w), labels, **options)[0] / size,
        *(randn(6, 16, dtype=FP16), randn(50, 16, dtype=FP16, scale=0.3)),
    )


@on_either
@each_dtype
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("unseen", [1e12, math.inf])
def test_the_weight_of_a_class_that_is_no_label_does_not_matter(unseen, reduction, dtype):
    labels = tensor([4, 9, -100, 4, 30, 7])
    options = {
        "class_weight": (1 / labels[labels >= 0].bincount(minlength=50)).clamp(max=unseen),
        "reduction": reduction,
    }
    inputs = randn(6, 16, dtype=dtype), randn(50, 16, dtype=dtype, scale=0.3)
    for ours in (
        lambda h, w: ops.linear_cross_entropy(h, w, labels, **options),
        lambda h, w: ops.cross_entropy(F.linear(h, w), labels, **options),
    ):
        assert_matches(ours, lambda h, w: torchs(F.linear(h, w), labels, **options)[0], *inputs)


@pytest.mark.parametrize("smoothing", [0.1, 1.0])
def test_under_smoothing_a_heavy_class_that_is_no_label_stays_within_fp16(smoothing):
    labels, weights = randint(40, 6), weights_for(50).index_fill(0, tensor([45]), 1e6)
    options = {"class_weight": weights, "label_smoothing": smoothing, "reduction": "sum"}
    assert_matches(
        lambda h, w: ops.linear_cross_entropy(h, w, labels, **options) / 1e4,
        lambda h, w: torchs(F.linear(h, w), labels, **options)[0] / 1e4,
        *(randn(6, 16, dtype=FP16), randn(50, 16, dtype=FP16, scale=0.3)),
    )


def test_class_weights_with_no_rows():
    hidden, weight = randn(0, 16), randn(50, 16)
    ops.linear_cross_entropy(hidden, weight, randint(50, 0), class_weight=weights_for(50), reduction="sum").backward()
    assert not weight.grad.any()


def test_num_items_in_batch_replaces_the_total_weight():
    logits, labels, weights = randn(9, 50), labels_for(9, classes=50), weights_for(50)
    ours = ops.cross_entropy(logits, labels, class_weight=weights, num_items_in_batch=37)
    torch.testing.assert_close(ours, F.cross_entropy(logits, labels, weights, reduction="sum") / 37)


def through_the_head(logits, labels, **options):
    identity = torch.eye(len(logits), dtype=logits.dtype, device=DEVICE)
    return ops.linear_cross_entropy(identity, logits.T, labels, **options)


each_op = pytest.mark.parametrize("op", [ops.cross_entropy, through_the_head], ids=["logits", "head"])


@on_either
@each_op
@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("classes", [50, 40001])
def test_the_prediction_is_the_first_of_the_largest_logits(classes, softcap, op):
    logits, last = randn(6, classes, dtype=BF16, grad=False), classes - 1
    logits[0, last], logits[1, [7, 9, last]], logits[2] = 50, 50, -3
    logits[3, 1], logits[3, last - 1] = 60, 70  # the cap makes these equal
    logits[4] = -logits[4].abs() - 2
    logits[4, last - 2] = -1  # below the zeros that fill a tile
    labels, options = tensor([last, 9, 0, last - 1, 5, -100]), ALL_RESULTS | {"softcap": softcap}
    _, _, accuracy, predicted = op(logits.requires_grad_(), labels, **options)
    assert predicted.tolist() == [last, 7, 0, last - 1, last - 2, -1] and accuracy.item() == pytest.approx(3 / 5)
    assert op(logits, labels, reduction="none", **options)[2].tolist() == [1, 0, 1, 1, 0, 0]


def test_a_row_without_a_number_still_predicts_a_class():
    logits = tensor([[math.nan] * 5, [-math.inf] * 5])
    assert ops.cross_entropy(logits, tensor([1, 1]), return_predicted_tokens=True)[1].tolist() == [0, 0]


@on_either
@each_op
def test_asking_for_more_changes_neither_the_loss_nor_the_gradient(op):
    logits, labels = randn(20, 50, dtype=BF16), labels_for(20, classes=50)
    plain, (loss, *more) = op(logits, labels, z_loss=0.1), op(logits, labels, z_loss=0.1, **ALL_RESULTS)
    assert torch.equal(loss, plain) and not any(x.requires_grad for x in more)
    assert torch.equal(*torch.autograd.grad(loss, logits), *torch.autograd.grad(plain, logits))


@on_either
@each_op
def test_with_no_label_the_accuracy_and_the_gradient_are_zero(op):
    logits, options = randn(4, 50), {"class_weight": weights_for(50), "label_smoothing": 0.1}
    ops.cross_entropy(logits, randint(50, 4))
    loss, _, accuracy, predicted = op(logits, tensor([-100] * 4), **options, **ALL_RESULTS)
    assert loss.isnan() and accuracy == 0 and predicted.tolist() == [-1] * 4
    assert not torch.autograd.grad(loss, logits)[0].any()


def test_results_have_the_labels_shape():
    results = ops.cross_entropy(randn(2, 3, 50), randint(50, 2, 3), reduction="none", **ALL_RESULTS)
    assert [(x.shape, x.dtype) for x in results] == [((2, 3), FP32)] * 3 + [((2, 3), torch.int64)]


@each_op
def test_bad_class_weights_are_refused(op):
    logits, labels = randn(2, 8), tensor([1, 2])
    with pytest.raises(ValueError, match=r"class_weight has shape \[7\]; expected \[8\]"):
        op(logits, labels, class_weight=weights_for(7))
    with pytest.raises(TypeError, match="class_weight is a list"):
        op(logits, labels, class_weight=[1.0] * 8)
    with pytest.raises(ValueError, match="class_weight requires a gradient"):
        op(logits, labels, class_weight=randn(8))
    with pytest.raises(IndexError, match="labels holds 8"):
        op(logits, tensor([1, 8]), class_weight=weights_for(8))


def test_an_implementation_that_knows_neither_trait_gets_its_six_arguments_or_is_passed_over(backend, monkeypatch):
    def mine(logits, labels, ignore_index, label_smoothing, softcap, z_loss):
        return 2 * reference.cross_entropy(logits, labels)

    backend("auto")
    monkeypatch.setattr(registry, "_choices", {})
    monkeypatch.setitem(registry._table, "cross_entropy", {"torch": ops.implementations("cross_entropy")[-1]})
    ops.register(ops.Implementation("cross_entropy", "mine", mine, priority=50))
    logits, labels = randn(3, 8), randint(8, 3)
    loss, _ = ops.cross_entropy(logits, labels, return_token_accuracy=True)
    torch.testing.assert_close(ops.cross_entropy(logits, labels), 2 * loss)


@pytest.mark.exhaustive
@each_op
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_torch_compile_takes_them_in_one_graph(reduction, op):
    arguments = randn(9, 50), labels_for(9, classes=50)
    options = ALL_RESULTS | {"class_weight": weights_for(50), "z_loss": 0.1, "reduction": reduction}
    torch.compiler.reset()
    compiled = torch.compile(op, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(both_passes(compiled, *arguments, **options), both_passes(op, *arguments, **options))
