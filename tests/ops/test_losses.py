import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from liger_patch import ops, reference
from liger_patch.ops import _head_chunks as chunking
from liger_patch.testing.accuracy import assert_accurate, assert_matches
from tests.support import BF16, DEVICE, FP16, FP32, each_dtype, each_layout, laid_out, randint, randn, tensor

SETTINGS = {
    "plain": {},
    "softcap": {"softcap": 2.0},
    "everything": {"softcap": 30.0, "label_smoothing": 0.1, "z_loss": 0.01, "ignore_index": 3},
}
each_setting = pytest.mark.parametrize("setting", SETTINGS)
each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def labels_for(*shape, classes, ignore_index=-100):
    return randint(classes, *shape).masked_fill(randint(4, *shape) == 0, ignore_index)


def unfused(logits, labels, reduction="mean", **settings):
    losses = reference.cross_entropy(logits.flatten(0, -2), labels.flatten(), **settings).view(labels.shape)
    count = (labels != settings.get("ignore_index", -100)).sum()
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[reduction]


def check_linear(hidden, weight, bias, labels, **options):
    assert_matches(
        lambda h, w, b: ops.linear_cross_entropy(h, w, labels, bias=b, **options),
        lambda h, w, b: unfused(F.linear(h, w, b), labels, **options),
        *(hidden, weight, bias),
    )


@each_dtype
@each_setting
@pytest.mark.parametrize("shape", [(2, 9, 50), (5, 40001)])
def test_cross_entropy(shape, setting, dtype, launched):
    options = SETTINGS[setting] | {"reduction": "none"}
    labels = labels_for(*shape[:-1], classes=shape[-1], ignore_index=options.get("ignore_index", -100))
    logits = randn(*shape, dtype=dtype, scale=3)
    assert_matches(partial(ops.cross_entropy, **options), partial(unfused, **options), logits, labels)
    assert launched == ["cross_entropy_forward", "cross_entropy_backward"]


@each_reduction
def test_cross_entropy_is_torchs(reduction):
    options = {"reduction": reduction, "label_smoothing": 0.2}
    functions = (partial(f, **options) for f in (ops.cross_entropy, F.cross_entropy))
    assert_matches(*functions, randn(9, 50), labels_for(9, classes=50))


@each_layout
def test_strided_inputs(layout):
    labels = labels_for(18, classes=50)[::2]
    assert_matches(ops.cross_entropy, F.cross_entropy, *laid_out(layout, randn(9, 50)), labels)
    check_linear(*laid_out(layout, randn(9, 16), randn(50, 16)), None, labels)


def test_masked_and_huge_logits():
    logits = randn(3, 40001, grad=False)
    logits[0, :39000], logits[1] = -math.inf, logits[1] + 1e4
    functions = (partial(f, reduction="none") for f in (ops.cross_entropy, F.cross_entropy))
    assert_matches(*functions, logits.requires_grad_(), tensor([40000, 5, 6]))


@each_dtype
@each_setting
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_linear_cross_entropy(reduction, setting, dtype, either):
    labels = labels_for(2, 20, classes=301, ignore_index=SETTINGS[setting].get("ignore_index", -100))
    hidden, weight, bias = (
        randn(2, 20, 32, dtype=dtype),
        randn(301, 32, dtype=dtype, scale=0.3),
        randn(301, dtype=dtype),
    )
    check_linear(hidden, weight, None if setting == "plain" else bias, labels, reduction=reduction, **SETTINGS[setting])


@pytest.mark.parametrize("trained", range(3))
def test_any_one_input_may_be_the_only_one_that_trains(trained, either):
    tensors = [randn(*shape, grad=i == trained) for i, shape in enumerate([(20, 16), (50, 16), (50,)])]
    check_linear(*tensors, labels_for(20, classes=50), reduction="sum")


def test_num_items_in_batch_and_an_outer_factor(either):
    labels = labels_for(20, classes=50)
    assert_matches(
        lambda h, w: 0.25 * ops.linear_cross_entropy(h, w, labels, num_items_in_batch=torch.tensor(37)),
        lambda h, w: 0.25 * F.cross_entropy(h @ w.T, labels, reduction="sum") / 37,
        *(randn(20, 16), randn(50, 16)),
    )


@pytest.mark.parametrize("count", [None, 37])
@pytest.mark.parametrize("fused", [True, False])
def test_with_no_label_at_all_the_gradients_are_zero(fused, count, either):
    hidden, weight, labels = randn(4, 16), randn(50, 16), tensor([-100] * 4)
    arguments = (hidden, weight, labels) if fused else (hidden @ weight.T, labels)
    loss = (ops.linear_cross_entropy if fused else ops.cross_entropy)(*arguments, num_items_in_batch=count)
    loss.backward()
    assert loss.isnan() if count is None else loss == 0
    assert not hidden.grad.any() and not weight.grad.any()


def test_fp16_gradients_of_a_large_vocabulary_do_not_underflow():
    rows = 1024 if DEVICE == "cuda" else 64
    labels, scale = randint(40000, rows), 4096 * rows / 1024
    hidden, weight = randn(rows, 16, dtype=FP16), randn(40000, 16, dtype=FP16, scale=0.01)
    (scale * ops.linear_cross_entropy(hidden, weight, labels)).backward()
    exact = weight.detach().double().requires_grad_()
    (scale * F.cross_entropy(hidden.double() @ exact.T, labels)).backward()
    unlabelled = torch.ones(40000, dtype=torch.bool, device=DEVICE).index_fill(0, labels, False)
    assert (weight.grad - exact.grad)[unlabelled].norm() < 0.002 * exact.grad[unlabelled].norm()


def test_many_bf16_chunks_lose_no_accuracy(monkeypatch):
    monkeypatch.setattr(chunking, "CHUNK_ROWS", 2)
    check_linear(randn(200, 16, dtype=BF16), randn(24, 16, dtype=BF16, scale=0.3), None, randint(24, 200))


@pytest.mark.parametrize(("rows", "products"), [(40, 3), (41, 18)])
def test_rows_that_fit_in_the_room_of_the_fp32_gradient_make_one_chunk(rows, products, monkeypatch):
    monkeypatch.setattr(chunking, "CHUNK_ROWS", 8)
    hidden, weight, labels = randn(rows, 16, dtype=BF16), randn(50, 16, dtype=BF16, scale=0.3), randint(50, rows)
    check_linear(hidden, weight, None, labels)
    with Products() as seen:
        loss = ops.linear_cross_entropy(hidden, weight, labels)
        first = torch.autograd.grad(loss, weight, retain_graph=True)
    assert len(seen.shapes) == products and torch.equal(*first, *torch.autograd.grad(loss, weight))


def test_autocast_gives_fp32_weights_an_fp32_gradient(either):
    hidden, weight, labels = randn(20, 16), randn(50, 16), randint(50, 20)
    exact = [t.detach().double().requires_grad_() for t in (hidden, weight)]
    with torch.autocast(DEVICE, BF16):
        ours, plain = ops.linear_cross_entropy(hidden, weight, labels), unfused(F.linear(hidden, weight), labels)
    gradients = [torch.autograd.grad(loss, (hidden, weight)) for loss in (ours, plain)]
    for triple in zip(*gradients, torch.autograd.grad(unfused(F.linear(*exact), labels), exact), strict=True):
        assert triple[0].dtype == FP32
        assert_accurate(*triple)


class Products(TorchDispatchMode):
    """Notes the shape of each matrix product, and the size of the largest tensor made."""

    def __init__(self):
        super().__init__()
        self.shapes, self.largest = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            self.shapes.append(tuple(result.shape))
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.largest = max(self.largest, result.numel())
        return result


def test_no_work_for_unlabelled_rows_a_frozen_head_or_evaluation(either):
    hidden, weight, labels = randn(40, 16), randn(50, 16, grad=False), tensor([-100] * 35 + [1] * 5)
    with Products() as products:
        ops.linear_cross_entropy(hidden, weight, labels).backward()
        with torch.no_grad():
            ops.linear_cross_entropy(hidden, weight, labels)
    assert products.shapes == [(5, 50), (5, 16), (5, 50)]


def test_the_logits_never_exist_all_at_once(either):
    hidden, weight, labels = randn(160, 4), randn(640, 4), randint(640, 160)
    with Products() as products:
        ops.linear_cross_entropy(hidden, weight, labels).backward()
    assert products.largest == 8 * 640


@pytest.mark.parametrize("label", [40, -1])
def test_a_label_outside_the_vocabulary_raises(label):
    with pytest.raises(IndexError, match=f"labels holds {label}; expected 0 to 39"):
        ops.cross_entropy(randn(2, 40), tensor([0, label]))
    with pytest.raises(ValueError, match=f"labels holds {label}"):
        ops.linear_cross_entropy(randn(2, 8), randn(40, 8), tensor([0, label]))


def test_what_comes_back_for_an_ignored_row_is_ignored(either):
    labels = tensor([[1, 2, -100], [-100] * 3])
    assert_matches(
        lambda h, w: (ops.linear_cross_entropy(h, w, labels, reduction="none").sum(1) / tensor([2, 0])).nanmean(),
        lambda h, w: F.cross_entropy(h[0] @ w.T, labels[0]),
        *(randn(2, 3, 16), randn(50, 16)),
    )
