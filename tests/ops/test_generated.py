"""Each op against its reference, on drawn shapes, layouts, dtypes, options and values.

`--hypothesis-profile=long` searches further.
"""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from liger_patch import ops, reference
from liger_patch.kernels.cross_entropy import LARGEST_ROUGH_CAP
from liger_patch.kernels.launcher import launch
from liger_patch.ops import _head_chunks
from tests import calls
from tests.ops.drawing import DTYPES, EXTREME, ORDINARY, WRITABLE, generated
from tests.ops.test_softplus import users_kernel
from tests.ops.unlucky import assert_all_accurate
from tests.support import DEVICE, FP32, each_dtype

FP8 = torch.float8_e4m3fn
INDICES = (torch.int64, torch.int32)
ROWS = (5, 0, 1, 2, 17, 67)
WIDTHS = (37, 1, 2, 16, 64, 127, 1025, 2049)
LENGTHS = (7, 0, 1, 2, 33, 65, 131)
MASKED = (*EXTREME, "masked", "lowest")
MILD = ("normal", "tiny", "ties", "zeros")


def _ops_of(mark):
    return mark.args[1] if mark.name == "parametrize" and mark.args[0] == "op" else ()


def test_no_op_is_left_out():
    registry = {"Implementation", "explain", "implementations", "pin", "register"}
    assert set(ops.__all__) - registry == {*calls.ARGUMENTS, "tl_softplus", "tl_softplus2"}
    tests = {name.removeprefix("test_"): test for name, test in globals().items() if name.startswith("test_")}
    grouped = {op for test in tests.values() for mark in getattr(test, "pytestmark", ()) for op in _ops_of(mark)}
    assert set(calls.ARGUMENTS) <= set(tests) | grouped


@each_dtype
@pytest.mark.parametrize("count", [1, 3, 1000])
def test_the_rule_still_fails_a_wrong_result_however_small(count, dtype):
    x = (torch.rand(count) + 1).to(dtype)

    def judge(result):
        assert_all_accurate({"y": result.to(dtype)}, lambda: {"y": F.silu(x) * x}, {"y": exact})

    judge(exact := F.silu(x.double()) * x)
    with pytest.raises(AssertionError, match="above the allowed"):
        judge(exact * (1 + (25 if dtype == FP32 else 8) * torch.finfo(dtype).eps))


def rows_of(case, widths=WIDTHS, rows=ROWS):
    width = case.form("width", (*widths, 0))
    outer = case.form("outer dimensions", ((), (2,), (1, 3), None))
    return (width,) if outer is None else (*outer, case.any("rows", rows if width < 1000 else rows[:4]), width)


def companion(case, name, dtype):
    """The dtype of a second operand, which autocast may have left in fp32."""
    return case.form(f"dtype of {name}", (dtype, dtype, FP32))


def trains(case, name):
    return case.form(f"{name} trains", (True, True, False))


@generated
def test_rms_norm(case):
    shape, dtype = rows_of(case, (*WIDTHS, 8193)), case.form("dtype", DTYPES)
    x, weight = case.tensor("x", shape, dtype, EXTREME, trains(case, "x")), None
    if case.form("weighted", (True, True, False)):
        weight = case.tensor("weight", shape[-1:], companion(case, "weight", dtype), grad=trains(case, "weight"))
    options = {"eps": case.any("eps", (1e-6, 1e-3, 1.0)), "offset": case.any("offset", (0.0, 1.0))}
    options["cast_first"] = case.flag("cast_first")
    functions = partial(ops.rms_norm, **options), partial(reference.rms_norm, **options)
    case.check(*functions, x, weight, kernels=("rms_norm_forward", "rms_norm_backward"))


@generated
def test_layer_norm(case):
    shape, dtype = rows_of(case, (*WIDTHS, 8193)), case.form("dtype", DTYPES)
    x = case.tensor("x", shape, dtype, EXTREME, trains(case, "x"))
    weight, bias = (
        case.tensor(name, shape[-1:], companion(case, name, dtype), grad=trains(case, name))
        if case.form(f"has {name}", (True, True, False))
        else None
        for name in ("weight", "bias")
    )
    eps = case.any("eps", (1e-6, 1e-3, 1.0))
    functions = partial(ops.layer_norm, eps=eps), partial(reference.layer_norm, eps=eps)
    case.check(*functions, x, weight, bias, kernels=("layer_norm_forward", "layer_norm_backward"))


@pytest.mark.parametrize("op", ["swiglu", "geglu"])
@generated
def test_glu(case, op):
    shape, dtype = rows_of(case), case.form("dtype", DTYPES)
    gate = case.tensor("gate", shape, dtype, EXTREME, trains(case, "gate"))
    up = case.tensor("up", shape, companion(case, "up", dtype), MILD, trains(case, "up"))
    options = {"approximate": case.form("approximate", ("tanh", "none"))} if op == "geglu" else {}
    functions = (partial(getattr(module, op), **options) for module in (ops, reference))
    case.check(*functions, gate, up, kernels=("glu_forward", "glu_backward"))


@pytest.mark.parametrize("op", ["softplus", "softplus2"])
@generated
def test_softplus(case, op):
    x = case.tensor("x", rows_of(case), case.form("dtype", DTYPES), MASKED, True)
    case.check(getattr(ops, op), getattr(reference, op), x, kernels=("softplus_forward", "softplus_backward"))


@generated
def test_the_device_functions(case):
    def ours(x):
        launch(users_kernel, 1, x.device, x, out := torch.empty(4, device=DEVICE))
        return out

    def plain(x):
        x = x.to(torch.promote_types(x.dtype, FP32))
        return reference.softplus(x) + reference.softplus2(x)

    x = case.tensor("x", (4,), case.form("dtype", DTYPES), MASKED, layouts=("dense", "offset"))
    case.check(ours, plain, x, kernels=("users_kernel",))


@generated
def test_softplus_gate(case):
    shape, dtype = rows_of(case, (12, 1, 2, 32, 257)), case.form("dtype", DTYPES)
    a = case.tensor("a", shape, dtype, EXTREME, trains(case, "a"))
    a_log = case.tensor("a_log", shape[-1:], companion(case, "a_log", dtype), MILD, trains(case, "a_log"))
    dt_bias = case.tensor("dt_bias", shape[-1:], companion(case, "dt_bias", dtype), grad=trains(case, "dt_bias"))
    kernels = ("softplus_gate_forward", "softplus_gate_backward")
    case.check(ops.softplus_gate, reference.softplus_gate, a, a_log, dt_bias, kernels=kernels)


@pytest.mark.parametrize("op", ["softmax", "sparsemax"])
@generated
def test_normalizer(case, op):
    *others, width = rows_of(case, (*WIDTHS, 4097, 32769), (3, 0, 1, 2, 17))
    dim = case.form("dim", (len(others), *range(len(others) + 1)))
    x = case.tensor("x", (*others[:dim], width, *others[dim:]), case.form("dtype", DTYPES), MASKED, True)
    dim, widens = dim - x.dim() * case.any("dim from the end", (0, 1)), case.form("to fp32", (False, False, True))

    def call(function, x):
        return function(x, dim, dtype=torch.promote_types(x.dtype, FP32) if widens else None)

    if op == "softmax":
        kernels = ("softmax_wide",) if width > 32768 else ("softmax_forward", "softmax_backward")
    else:
        kernels = ("sparsemax_wide_forward" if width > 4096 else "sparsemax_forward", "sparsemax_backward")
    case.check(partial(call, getattr(ops, op)), partial(call, getattr(reference, op)), x, kernels=kernels)


def rotary_sizes(case):
    size = case.form("head size", (16, 2, 3, 64, 80, 130))
    return size, case.form("rotary size", (size // 2 * 2, size // 2 * 2, 2, max(2, size // 4 * 2)))


@generated
def test_rope(case):
    (size, rotary), dtype = rotary_sizes(case), case.form("dtype", DTYPES)
    batch, length = case.form("batch", (2, 1, 3, 0)), case.any("length", LENGTHS)
    q, k = (
        case.tensor(name, (batch, case.form(f"{name} heads", heads), length, size), dtype, EXTREME, trains(case, name))
        for name, heads in (("q", (4, 1, 7)), ("k", (2, 1, 3, 0)))
    )
    shape, angle_dtype = (case.form("batch of angles", (1, batch)), length, rotary), companion(case, "angles", dtype)
    cos, sin = (case.placed(name, case.randn(*shape).sin().to(angle_dtype)) for name in ("cos", "sin"))
    interleaved = case.flag("interleaved")
    functions = (partial(module.rope, interleaved=interleaved) for module in (ops, reference))
    case.check(*functions, q, k, cos, sin, kernels=("rope_rotate",))


def attention_operands(case, queries, keys, grad):
    """q, k, v and the sinks, and the options that training and decoding share."""
    dtype, batch = case.form("dtype", DTYPES), case.any("batch", (1, 2, 0))
    size = case.form("head size", (16, 1, 8, 24, 64, 65, 128, 256))
    groups = ((2, 1), (1, 1), (2, 2), (6, 2)) if grad else ((2, 1), (1, 1), (6, 2), (17, 1))
    heads, kv_heads = case.form("heads", groups)
    q = case.tensor("q", (batch, heads, queries, size), dtype, ORDINARY, grad)
    k = case.tensor("k", (batch, kv_heads, keys, size), dtype, MILD, grad and trains(case, "k"))
    v = case.tensor("v", (batch, kv_heads, keys, size), dtype, ORDINARY, grad and trains(case, "v"))
    sinks = None
    if case.flag("sinks"):
        sinks = case.tensor("sinks", (heads,), companion(case, "sinks", dtype), ("normal", "wide", "masked"), grad)
    options = {"scale": case.any("scale", (size**-0.5, 0.01, 0.3))}
    options["softcap"] = case.any("softcap", (2.0, 0.5, 50.0, 1e6)) if case.flag("capped") else None
    return (q, k, v, sinks), options


@generated
def test_attention(case):
    queries = case.any("queries", LENGTHS)
    keys = case.any("keys", (queries, queries, *LENGTHS))
    inputs, options = attention_operands(case, queries, keys, True)
    options |= {"causal": case.any("causal", (True, False)), "window": case.any("window", (None, 1, 3, 32, 66, 2**70))}
    batch, masks = len(inputs[0]), {}
    ranges = torch.tensor([0, keys]).repeat(batch, queries, 1)
    if case.flag("ranges"):
        dtype = case.form("dtype of key_ranges", INDICES)
        ranges = case.randint(-3, keys + 4, batch, queries, 2).sort().values
        if case.any("unbounded", (False, True)):
            ranges = torch.where(
                ranges < 1, torch.iinfo(dtype).min, ranges.where(ranges < keys, torch.iinfo(dtype).max)
            )
        masks["key_ranges"] = case.placed("key_ranges", ranges.to(dtype))
        ranges = masks["key_ranges"].cpu().long().contiguous().clone()
    if case.flag("padding"):
        real = case.randint(0, case.any("one key in", (4, 2, 1)), batch, keys) > 0
        masks["padding_mask"] = case.placed("padding_mask", real.to(case.any("its dtype", (torch.bool, *INDICES))))
    if case.flag("documents") and queries <= keys:
        cuts = case.randint(0, case.any("document length", (30, 3)), batch, keys) == 0
        masks["document_ids"] = case.placed("document_ids", cuts.cumsum(1) % 2)  # an id may come again
        for row, ids in zip(ranges, masks["document_ids"].cpu(), strict=True):
            lengths = ids.unique_consecutive(return_counts=True)[1]
            own = torch.stack([lengths.cumsum(0) - lengths, lengths.cumsum(0)], 1).repeat_interleave(lengths, 0)
            row.copy_(row.clamp(*own[keys - queries :].split(1, 1)))

    def plain(q, k, v, sinks):
        real = masks["padding_mask"].cpu().bool() if "padding_mask" in masks else None
        window = options["window"] and min(options["window"], queries + keys)
        return reference.attention(
            q, k, v, **options | {"window": window}, sinks=sinks, key_ranges=ranges, key_mask=real
        )

    def ours(q, k, v, sinks):
        return ops.attention(q, k, v, sinks=sinks, **options, **masks)

    case.check(ours, plain, *inputs, kernels=("attention_forward", "attention_dq"), rebuilt_weights=True)


@pytest.mark.parametrize("op", ["decode_attention", "decode_attention_partials"])
@generated
def test_decoding(case, op):
    keys = case.any("keys", (*LENGTHS, 257))
    inputs, options = attention_operands(case, 1, keys, False)
    options["window"] = case.any("window", (3, 1, 70, 2**30)) if case.flag("windowed") else None
    options["splits"] = case.any("splits", (2, 3, 5)) if case.form("split", (True, True, False)) else 1
    for name, low, high in (("starts", -2, keys // 2 + 2), ("lengths", -1, keys + 3), ("position", -2, keys + 3)):
        if case.flag(name):
            values = case.randint(low, high, len(inputs[0])).to(case.form(f"dtype of {name}", INDICES))
            options[name] = case.placed(name, values)
    if "position" not in options and case.flag("one position") and keys:
        options["position"] = case.any("position", range(keys))
    on_cpu = {name: x.cpu() if torch.is_tensor(x) else x for name, x in options.items()}
    case.check(
        lambda q, k, v, sinks: getattr(ops, op)(q, k, v, sinks=sinks, **options),
        lambda q, k, v, sinks: getattr(reference, op)(q, k, v, sinks=sinks, **on_cpu),
        *inputs,
        kernels=("decode_partials",),
    )


@generated
def test_merge_attention(case):
    shape = case.any("batch", (2, 1, 0)), case.form("heads", (3, 1)), case.any("splits", (3, 0, 1, 2, 65))
    outputs = case.tensor("outputs", (*shape, case.form("head size", (16, 1, 24, 256))), FP32, EXTREME)
    lse = case.tensor("lse", shape, FP32, (*EXTREME, "masked"))
    case.check(ops.merge_attention, reference.merge_attention, outputs, lse, kernels=("decode_merge",))


def drawn_labels(case, shape, classes):
    ignore_index = case.any("ignore_index", (-100, 0, classes))
    labels = case.randint(0, max(classes, 1), *shape)
    ignored = case.randint(0, 4, *shape) < (case.any("ignored in four", (1, 0, 3, 4)) if classes else 4)
    labels = labels.masked_fill(ignored, ignore_index).to(case.any("dtype of labels", INDICES))
    return case.placed("labels", labels), ignore_index


def drawn_cap(case, dtype):
    """The softcap, and the error that the docs allow its tanh."""
    softcap = case.any("softcap", (30.0, 0.5, 2.0)) if case.flag("capped") else None
    softcap = 1e6 if softcap and case.form("loosely", (False, False, True)) else softcap
    return softcap, 2.0**-22 if softcap and softcap <= LARGEST_ROUGH_CAP and dtype != FP32 else 0.0


def loss_options(case, classes, ignore_index, softcap):
    options = {"ignore_index": ignore_index, "softcap": softcap, "z_loss": case.any("z_loss", (0.0, 1e-4, 0.1))}
    options["label_smoothing"] = case.any("label_smoothing", (0.1, 1.0)) if case.flag("smoothed") and classes else 0.0
    options["reduction"] = case.form("reduction", ("none", "mean", "sum"))
    if options["reduction"] == "mean":
        options["num_items_in_batch"] = case.any("num_items_in_batch", (None, 37, torch.tensor(5)))
    return options


def plain_loss(logits, labels, reduction, num_items_in_batch=None, **settings):
    flat = logits.reshape(labels.numel(), logits.shape[-1]), labels.flatten().long()
    losses, count = reference.cross_entropy(*flat, **settings), (labels != settings["ignore_index"]).sum()
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses.view(labels.shape)
    count = count if num_items_in_batch is None else num_items_in_batch
    return losses.sum() / count if count else losses.sum() + math.nan


@generated
def test_cross_entropy(case):
    shape, dtype = rows_of(case, (*WIDTHS, 4097, 16385)), case.form("dtype", DTYPES)
    (labels, ignore_index), (softcap, tanh_error) = drawn_labels(case, shape[:-1], shape[-1]), drawn_cap(case, dtype)
    options = loss_options(case, shape[-1], ignore_index, softcap)
    # Smoothing sums the logits, and the z-loss squares them.
    kinds = EXTREME if options["label_smoothing"] or options["z_loss"] else (*EXTREME, "masked")
    logits = case.values("logits", shape, dtype, kinds)
    logits = case.placed("logits", logits.where(logits.isfinite().any(-1, keepdim=True), 0), WRITABLE)
    functions = partial(ops.cross_entropy, **options), partial(plain_loss, **options)
    kernels = ("cross_entropy_forward", "cross_entropy_backward")
    case.check(*functions, logits.requires_grad_(), labels, kernels=kernels, tanh_error=tanh_error)


def head_operands(case, fewest_classes):
    shape, dtype = rows_of(case, (16, 1, 7, 33), (5, 0, 1, 2, 17)), case.form("dtype", DTYPES)
    classes = case.form("classes", (50, 1, 2, 64, 257, 16385, fewest_classes))
    hidden = case.tensor("hidden", shape, dtype, ORDINARY, trains(case, "hidden"))
    weight = case.tensor("weight", (classes, shape[-1]), dtype, MILD, trains(case, "weight"))
    bias = case.tensor("bias", (classes,), dtype, grad=trains(case, "bias")) if case.flag("biased") else None
    labels, ignore_index = drawn_labels(case, shape[:-1], classes)
    return (hidden, weight, bias, labels), ignore_index, *drawn_cap(case, dtype)


def check_in_chunks(case, ours, plain, inputs, ignore_index, kernel, tanh_error):
    kernels = (kernel,) if (inputs[3] != ignore_index).any() else ()
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(_head_chunks, "CHUNK_ROWS", case.any("rows in a chunk", (4096, 8)))
        case.check(ours, plain, *inputs, kernels=kernels, tanh_error=tanh_error)


@generated
def test_linear_cross_entropy(case):
    inputs, ignore_index, softcap, tanh_error = head_operands(case, 0)
    options = loss_options(case, len(inputs[1]), ignore_index, softcap)

    def ours(hidden, weight, bias, labels):
        return ops.linear_cross_entropy(hidden, weight, labels, bias=bias, **options)

    def plain(hidden, weight, bias, labels):
        return plain_loss(F.linear(hidden, weight, bias), labels, **options)

    check_in_chunks(case, ours, plain, inputs, ignore_index, "cross_entropy_forward", tanh_error)


@generated
def test_token_logprobs(case):
    inputs, ignore_index, softcap, tanh_error = head_operands(case, 1)
    options = {"ignore_index": ignore_index, "softcap": softcap, "temperature": case.any("temperature", (1, 0.1, 3.0))}
    entropy, argmax = case.flag("entropy"), case.flag("argmax")

    def ours(hidden, weight, bias, labels):
        results = ops.token_logprobs(
            hidden, weight, labels, bias=bias, return_entropy=entropy, return_argmax=argmax, **options
        )
        if argmax:
            check_argmax(results[-1].cpu(), *(x if x is None else x.detach().cpu() for x in inputs), ignore_index)
        return results[:-1] if argmax else results

    def plain(hidden, weight, bias, labels):
        flat = hidden.reshape(labels.numel(), hidden.shape[-1]), weight, bias, labels.flatten().long()
        results = reference.token_logprobs(*flat, entropy=entropy, **options)
        return tuple(x.view(labels.shape) for x in results if x is not None)

    check_in_chunks(case, ours, plain, inputs, ignore_index, "logprobs_rows", tanh_error)


@generated
def test_linear_divergence(case):
    inputs, ignore_index, softcap, tanh_error = head_operands(case, 1)
    (hidden, weight, _, labels), size = inputs, case.form("the teacher's width", (16, 5))
    shapes = {"hidden": (*labels.shape, size), "weight": (len(weight), size), "bias": (len(weight),)}
    dtype = companion(case, "the teacher", hidden.dtype)
    teacher = [case.tensor(f"the teacher's {name}", shape, dtype, MILD) for name, shape in shapes.items()]
    options = {"beta": case.form("beta", (0.0, 1.0, 0.5, 0.1)), "temperature": case.any("temperature", (1, 0.5, 3.0))}
    options |= {"softcap": softcap, "teacher_softcap": case.form("teacher_softcap", (None, softcap))}
    reduction = case.form("reduction", ("none", "sum"))

    def ours(hidden, weight, bias, labels, *teacher):
        given = {"bias": bias, "teacher_bias": teacher[2], "ignore_index": ignore_index, "reduction": reduction}
        return ops.linear_divergence(hidden, weight, *teacher[:2], labels, **given, **options)

    def plain(hidden, weight, bias, labels, *teacher):
        rows = [x.reshape(labels.numel(), x.shape[-1]) for x in (hidden, teacher[0])]
        counted = labels.flatten() != ignore_index
        losses = reference.linear_divergence(rows[0], weight, bias, rows[1], *teacher[1:], counted, False, **options)
        return losses.sum() if reduction == "sum" else losses.view(labels.shape)

    check_in_chunks(case, ours, plain, (*inputs, *teacher), ignore_index, "divergence_rows", tanh_error)


def check_argmax(chosen, hidden, weight, bias, labels, ignore_index):
    """The chosen class has the highest logit, to within the logits' rounding."""
    assert torch.equal(chosen == -1, labels == ignore_index)
    operands = [x if x is None else x.double() for x in (hidden, weight, bias)]
    logits, terms = F.linear(*operands), F.linear(*(x if x is None else x.abs() for x in operands))
    limits = torch.finfo(hidden.dtype)
    slack = limits.eps * (4 * terms.amax(-1) + limits.tiny)
    picked = logits.gather(-1, chosen.clamp(min=0)[..., None])[..., 0]
    assert (picked >= logits.amax(-1) - slack)[chosen >= 0].all()


def drawn_table(case, tokens, rotary):
    table = case.placed("table", case.randn(11, rotary).sin().to(case.form("dtype of table", (FP32, *DTYPES))))
    positions = case.placed("positions", case.randint(0, 9, tokens).to(case.form("dtype of positions", INDICES)))
    return positions, table


def drawn_scales(case, *names):
    """As the op takes them, and as numbers."""
    numbers = [case.any(name, (1.0, 0.125, 3.0)) for name in names]
    given = [torch.tensor(x, device=DEVICE) for x in numbers] if case.flag("scales are tensors") else numbers
    return dict(zip(names, given, strict=True)), numbers


def saturated(x, dtype):
    """An fp64 result as far as the range of `dtype` lets it go."""
    return x.clamp(-448, 448) if dtype == FP8 and x.dtype == torch.float64 else x


@generated
def test_rope_cached(case):
    (size, rotary), dtype, tokens = rotary_sizes(case), case.form("dtype", DTYPES), case.any("tokens", ROWS)
    heads = case.form("q heads", (4, 1, 7)), case.form("k heads", (2, 1, 3, 0))
    flat, in_place, interleaved = case.flag("flat"), case.flag("in place"), case.flag("interleaved")
    q, k = (
        case.tensor(name, (tokens, n * size) if flat else (tokens, n, size), dtype, EXTREME, layouts=WRITABLE)
        for name, n in zip("qk", heads, strict=True)
    )
    positions, table = drawn_table(case, tokens, rotary)
    offsets = case.placed("offsets", case.randint(0, 3, tokens)) if case.flag("offsets") else None
    scales, numbers = drawn_scales(case, "k_scale", "v_scale")
    v = k_cache = v_cache = slots = None
    cache_dtype = case.form("dtype of caches", (dtype, FP8, FP32, None))
    if cache_dtype is not None:
        pages, v_size = case.form("pages", ((5, 16), (80, 1), (27, 3))), case.form("size of v", (size, 5, 256, None))
        slots = case.placed("slots", torch.randperm(80, generator=case.generator)[:tokens] - 5, WRITABLE)
        k_cache = case.placed("k_cache", case.randn(*pages, heads[1], size).to(cache_dtype), WRITABLE)
        if v_size is not None:
            v = case.tensor("v", (tokens, heads[1], v_size), dtype, EXTREME)
            v_cache = case.placed("v_cache", case.randn(*pages, heads[1], v_size).to(cache_dtype), WRITABLE)

    def ours(q, k, positions, offsets, table, v, k_cache, v_cache, slots):
        options = {
            "head_size": size,
            "interleaved": interleaved,
            "offsets": offsets,
            "out": (q, k) if in_place else None,
        }
        caching = {"v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
        outputs = ops.rope_cached(q, k, positions, table, **options, **caching, **scales)
        return *outputs, *(x for x in (k_cache, v_cache) if x is not None)

    def plain(q, k, positions, offsets, table, v, k_cache, v_cache, slots):
        outputs, caches = (q.clone(), k.clone()), [x if x is None else x.clone() for x in (k_cache, v_cache)]
        by_head = [x.view(tokens, n, size) for x, n in zip((q, k, *outputs), heads * 2, strict=True)]
        reference.rope_cached(*by_head, positions, offsets, table, interleaved, v, *caches, slots, *numbers, None)
        return *outputs, *(saturated(x, cache_dtype) for x in caches if x is not None)

    inputs = q, k, positions, offsets, table, v, k_cache, v_cache, slots
    written = ("k_cache", "v_cache", *("qk" if in_place else ()))
    case.check(ours, plain, *inputs, kernels=("rope_cached_rotate",), written=written)


@generated
def test_mla_rope_fp8(case):
    rotary, dtype, tokens = case.form("rotary size", (64, 2, 18)), case.form("dtype", DTYPES), case.any("tokens", ROWS)
    q_heads, k_heads = case.form("q heads", ((4,), (1,), (7,))), case.form("k heads", ((), (1,), (2,), (0,)))
    sizes = rotary, rotary, case.form("size of q_nope", (128, 0, 1, 33)), case.form("size of k_nope", (128, 0, 513))
    parts = [
        case.tensor(name, (tokens, *heads, size), dtype, EXTREME)
        for name, heads, size in zip(
            ("q_rope", "k_rope", "q_nope", "k_nope"), (q_heads, k_heads) * 2, sizes, strict=True
        )
    ]
    scales, numbers = drawn_scales(case, "q_scale", "kv_scale")
    options = {"interleaved": case.flag("interleaved"), "dependent_launch": case.flag("dependent_launch")}
    if case.flag("out"):
        options["out"] = [case.placed("out", torch.ones(x.shape).to(FP8), WRITABLE) for x in parts]

    def plain(*inputs):
        outputs = [x.new_empty(x.shape, dtype=x.dtype if x.dtype == torch.float64 else FP8) for x in inputs[:4]]
        groups = ([x if x.dim() == 3 else x[:, None] for x in group] for group in (inputs[:4], outputs))
        reference.mla_rope_fp8(*groups, *inputs[4:], options["interleaved"], *numbers, None, False)
        return tuple(saturated(x, FP8) for x in outputs)

    ours, inputs = partial(ops.mla_rope_fp8, **options, **scales), (*parts, *drawn_table(case, tokens, rotary))
    case.check(ours, plain, *inputs, kernels=("mla_rope_quantise",), written=("out",))


def drawn_documents(case, batch, length):
    """Their ids, and where each token's starts."""
    if not case.flag("documents"):
        return None, None
    firsts = case.randn(batch, length) > case.any("how rare a start is", (1.5, 0, -9))
    return case.placed("ids", firsts.cumsum(1), WRITABLE), (firsts * torch.arange(length)).cummax(1).values


@generated
def test_causal_conv(case):
    (batch, length), dtype = (case.any("rows", (2, 1)), case.any("tokens", LENGTHS)), case.form("dtype", DTYPES)
    channels, taps = case.form("channels", (37, 1, 144)), case.form("taps", (4, 1, 3, 8))
    x = case.tensor("x", (batch, length, channels), dtype, grad=True)
    weight = case.tensor("weight", (channels, taps), companion(case, "weight", dtype), MILD, trains(case, "weight"))
    bias = case.tensor("bias", (channels,), weight.dtype, grad=True) if case.flag("bias") else None
    (ids, starts), activation = drawn_documents(case, batch, length), case.form("activation", ("silu", None))
    ours = partial(ops.causal_conv, activation=activation, document_ids=ids)
    plain = partial(reference.causal_conv, starts=starts, activation=activation)
    case.check(ours, plain, x, weight, bias, kernels=("causal_conv", "causal_conv_spread"))


@generated
def test_experts(case):
    """In fp32, since a sum over one expert's few rows gives the rule too little to go by in 16 bits."""
    tokens, (experts, top) = case.any("tokens", LENGTHS), case.form("experts", ((4, 2), (1, 1), (3, 3)))
    hidden, inner = case.form("sizes", ((24, 16), (1, 1), (37, 70)))
    shapes = {"x": (tokens, hidden), "weights": (tokens, top), "gate_up": (experts, 2 * inner, hidden)}
    shapes |= {"down": (experts, hidden, inner)}
    shapes |= {"gate_up_bias": (experts, 2 * inner), "down_bias": (experts, hidden)} if case.flag("biases") else {}
    x, *rest = (
        case.tensor(name, shape, FP32, ("normal",), name == "x" or case.flag(name)) for name, shape in shapes.items()
    )
    chosen = case.placed("chosen", case.randint(-1, experts + 1, tokens, top).to(case.form("indices", INDICES)))
    gating = case.form("activation", ("silu", "gelu_tanh", "clamped_silu")), case.flag("interleaved")

    def ours(*given):
        options = dict(zip(("gate_up_bias", "down_bias"), given[5:], strict=False))
        return ops.experts(*given[:5], **options, activation=gating[0], interleaved=gating[1])

    def plain(*given):
        return reference.experts(*(*given, None, None)[:7], *gating)

    case.check(ours, plain, x, chosen, *rest, kernels=("experts_product", "experts_gate_backward"))


@generated
def test_gated_delta_rule(case):
    """In fp32. With 16 bits the kernels round the state for each product, which `test_recurrent.py` bounds."""
    batch, length = case.any("rows", (2, 1)), case.any("tokens", LENGTHS)
    (key_heads, heads), (keys, values) = case.form("heads", ((1, 2), (2, 2))), case.form("sizes", ((16, 16), (5, 40)))
    q, k = (F.normalize(case.randn(batch, length, key_heads, keys), dim=-1) for _ in range(2))
    g, beta = (case.randn(batch, length, heads).sigmoid() for _ in range(2))
    given = {"q": q, "k": k, "v": case.randn(batch, length, heads, values), "g": -g * case.any("decay", (1, 0, 9))}
    inputs = [case.placed(name, x).requires_grad_() for name, x in (given | {"beta": beta}).items()]
    state = case.tensor("state", (batch, heads, keys, values), FP32, MILD, True) if case.flag("state") else None
    ids, starts = drawn_documents(case, batch, length)

    def ours(q, k, v, g, beta, state):
        return ops.gated_delta_rule(
            q, k, v, g, beta, scale=0.5, document_ids=ids, initial_state=state, return_state=True
        )

    def plain(q, k, v, g, beta, state):
        return reference.gated_delta_rule(q, k, v, g, beta, starts, state, 0.5)

    case.check(ours, plain, *inputs, state, kernels=("delta_scan", "delta_gradients"))
