"""Plain torch gives the references' values, with no more work or memory than stock. Work is counted, not timed."""

import copy
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.without_kernels import peak_bytes
from liger_patch import hardware, ops, patch, reference, registry, report
from liger_patch.ops import _head_chunks as head
from liger_patch.ops import _rms_norm
from liger_patch.testing.accuracy import assert_matches
from tests.hf.models import padded, tiny
from tests.hf.test_generation import assert_generates_as_stock
from tests.ops import test_attention, test_decode_attention
from tests.support import BF16, DEVICE, FP32, each_dtype, randint, randn, tensor


@pytest.fixture(autouse=True)
def no_triton(kernels_or_nothing, backend, monkeypatch):
    backend("auto")
    monkeypatch.setattr(hardware, "TRITON_PROBLEM", "is not installed")
    monkeypatch.setattr(registry, "_choices", {})


class Work(TorchDispatchMode):
    """The query-key pairs of each attention, the dtypes of the products, and the largest new tensor's elements."""

    def __init__(self):
        super().__init__()
        self.pairs, self.products, self.largest = [], set(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out, name = operator(*args, **kwargs or {}), operator.__name__
        if "scaled_dot_product" in name and "backward" not in name:
            self.pairs.append(args[0].shape[:3].numel() * args[1].shape[2])
        if name.startswith(("mm.", "addmm")):
            self.products.add(args[1].dtype)
        if isinstance(out, torch.Tensor) and not operator.is_view:
            self.largest = max(self.largest, out.numel())
        return out


@pytest.mark.parametrize("lengths", [(128,) * 15 + (120,), (128,) + (50,) * 15, (128,) + (16,) * 15], ids=sum)
def test_padding_is_dropped_only_where_that_saves_work(lengths):
    stock, inputs, pairs = tiny("llama", "sdpa"), padded(lengths, length=128), []
    for model in (patch(copy.deepcopy(stock)), stock):
        with Work() as work:
            model(**inputs)
        pairs.append(sum(work.pairs))
    assert 0 < pairs[0] <= pairs[1] / (1.5 if sum(lengths) < 400 else 1)


@pytest.mark.parametrize("variant", ["window", "position", "lengths", "starts", None])
@pytest.mark.parametrize("heads", [(8, 2), (2, 2)])
def test_decoding_on_sdpa_ignores_what_lies_outside_a_rows_keys(variant, heads):
    options, spans = test_decode_attention.VARIANTS.get(variant, (dict, test_decode_attention.WHOLE))
    q, k, v = test_decode_attention.inputs(heads)
    assert ops.explain("decode_attention", DEVICE, BF16, ["window", "key_ranges"]).name == "torch_sdpa"
    ours, by_row = partial(ops.decode_attention, **options()), partial(test_decode_attention.row_by_row, spans=spans)
    assert_matches(ours, by_row, q, k, v)
    for row, (lo, hi) in enumerate(spans):
        for x in (k, v):
            x[row, :, :lo] = x[row, :, hi:] = torch.nan
    assert_matches(ours, by_row, q, k, v)


@pytest.mark.parametrize("options", [{}, {"window": 9}, {"softcap": 2.0}], ids=str)
def test_decoding_does_not_repeat_the_cache(options):
    q, k, v = test_decode_attention.inputs()
    with Work() as work:
        ops.decode_attention(q, k, v, **options)
    assert work.largest <= k.numel()


@pytest.mark.parametrize(("family", "ours"), [("llama", False), ("qwen3", False), ("gemma2", True)])
def test_generation_runs_stocks_code_unless_that_would_drop_a_softcap(family, ours, monkeypatch):
    model, calls, norm = patch(tiny(family, "sdpa")), [], ops.rms_norm
    monkeypatch.setattr(ops, "rms_norm", lambda *args, **kwargs: (calls.append(1), norm(*args, **kwargs))[1])
    assert_generates_as_stock(tiny(family), model)
    assert bool(calls) == ours == bool(report(model)["attention"].modules)


def test_and_sees_a_change_and_a_hook():
    stock, model = tiny(), patch(tiny())
    changes = [
        lambda model: None,
        lambda model: setattr(model.model.layers[1].self_attn, "scaling", 0.9),
        lambda model: setattr(model.model.norm, "weight", torch.nn.Parameter(model.model.norm.weight + 1)),
        lambda model: model.model.norm.register_forward_hook(lambda norm, _, y: y * (1 + (norm is model.model.norm))),
    ]
    for change in changes:
        change(stock), change(model)
        assert_generates_as_stock(stock, model)


@each_dtype
def test_grouped_heads_without_a_mask(dtype):
    test_attention.check(*test_attention.inputs(40, dtype=dtype))


@pytest.fixture
def small_chunks(monkeypatch):
    """For a vocabulary of 512: chunks of 64 rows, and slices of 24."""
    monkeypatch.setattr(head, "CHUNK_ROWS", 64)
    for name in ("SLICE_ELEMENTS", "CPU_SLICE_ELEMENTS"):
        monkeypatch.setattr(head, name, 24 * 512)


@each_dtype
@pytest.mark.parametrize("rows", [50, 700], ids=["one chunk", "many"])
def test_the_losses_across_chunks_and_slices(rows, dtype, small_chunks):
    hidden, weight, labels = randn(rows, 256, dtype=dtype), randn(512, 256, dtype=dtype, scale=0.1), randint(512, rows)
    labels[::7] = -100
    assert_matches(
        partial(ops.linear_cross_entropy, labels=labels, reduction="sum", label_smoothing=0.1, z_loss=0.01),
        lambda x, w: reference.linear_cross_entropy(x, w, None, labels, True, label_smoothing=0.1, z_loss=0.01),
        hidden,
        weight,
    )
    assert_matches(
        partial(ops.token_logprobs, labels=labels),
        lambda x, w: reference.token_logprobs(x, w, None, labels)[0],
        hidden,
        weight,
    )


def test_the_loss_multiplies_in_bf16_and_holds_a_part_of_the_logits(small_chunks):
    hidden, weight, labels = randn(4096, 16, dtype=BF16), randn(512, 16, dtype=BF16), randint(512, 4096)
    with Work() as work:
        ops.linear_cross_entropy(hidden, weight, labels).backward()
    assert work.products == {BF16}
    peak = peak_bytes(lambda: ops.linear_cross_entropy(hidden, weight, labels).backward(), DEVICE)
    assert 0 < peak < 4096 * 512 * 2 / 3


def test_an_infinite_factor_leaves_a_zero_gradient_zero():
    assert head.scaled(tensor([[0.0, 2.0]]), tensor(torch.inf), BF16, "torch").tolist() == [[0, torch.inf]]


@pytest.mark.parametrize("settings", [(0.0, True), (1.0, False)], ids=["llama", "gemma"])
@pytest.mark.parametrize(("dtype", "gain"), [(FP32, FP32), (BF16, BF16), (BF16, FP32)], ids=str)
def test_torchs_fused_norm_is_the_reference(dtype, gain, settings):
    fused, plain = (
        partial(each, eps=1e-6, offset=settings[0], cast_first=settings[1])
        for each in (_rms_norm._fused_on_torch, reference.rms_norm)
    )
    assert_matches(fused, plain, randn(3, 7, 96, dtype=dtype), randn(96, dtype=gain))
