"""Tensors past 2^31 elements, and counts past the 65,535 that a grid's second and third axes hold.

Each test stays under 30 GiB.
"""

import gc
from functools import partial

import pytest
import torch

from liger_patch import ops
from tests.support import BF16, DEVICE, FP32

pytestmark = pytest.mark.gpu

ELEMENTS = 2**31
MANY = 2**16 + 1
FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _memory_is_given_back():
    yield
    gc.collect()
    torch.cuda.empty_cache()


def randn(*shape, dtype=BF16, grad=True):
    return torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=grad)


def randint(high, *shape):
    return torch.randint(high, shape, device=DEVICE)


def rows_past(*shape):
    """A shape whose last two rows start past `ELEMENTS`."""
    return -(-ELEMENTS // torch.Size(shape).numel()) + 2, *shape


def ends(x):
    return torch.cat([x[:2], x[-2:]]).detach()


def ends_of_both_passes(function, tensors):
    outputs = function(*tensors)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    leaves = [x for x in tensors if x.requires_grad]
    # The outputs serve as their own incoming gradients, which takes no more memory.
    gradients = torch.autograd.grad(outputs, leaves, [y.detach() for y in outputs]) if leaves else ()
    return [ends(x.view(torch.uint8) if x.dtype == FP8 else x) for x in (*outputs, *gradients)]


def assert_close(whole, alone):
    """Two launches may add in another order, and so round differently. A wrong address is off by the values' size."""
    assert alone.abs().max() > 0
    torch.testing.assert_close(whole, alone, rtol=0, atol=2**-6 * alone.abs().max().item())


def check_ends(function, *tensors):
    """The first and last two rows of each output and gradient are what those rows give alone."""
    whole = ends_of_both_passes(function, tensors)
    alone = ends_of_both_passes(function, [ends(x).requires_grad_(x.requires_grad) for x in tensors])
    for pair in zip(whole, alone, strict=True):
        assert_close(*pair) if pair[0].is_floating_point() else torch.testing.assert_close(*pair)


@pytest.mark.parametrize("op", ["softplus", "softplus2", "softmax", "sparsemax"])
def test_rows_of_one_operand(op):
    check_ends(getattr(ops, op), randn(*rows_past(4096)))


@pytest.mark.parametrize("op", ["softmax", "sparsemax"])
@pytest.mark.parametrize("shape", [(40000,), (64, 64)], ids=["wide rows", "an inner dimension"])
def test_the_other_forms_of_the_normalizers(shape, op):
    check_ends(partial(getattr(ops, op), dim=1), randn(*rows_past(*shape)))


@pytest.mark.parametrize("op", ["swiglu", "geglu"])
def test_glu(op):
    up = randn(1, 4096, grad=False)
    check_ends(getattr(ops, op), gate := randn(*rows_past(4096)), up.expand_as(gate))


def test_rms_norm():
    x, weight = randn(*rows_past(4096)), randn(4096)
    check_ends(partial(ops.rms_norm, weight=weight), x)
    upstream = torch.zeros_like(x)
    upstream[-2:] = 1
    whole = torch.autograd.grad(ops.rms_norm(x, weight), weight, upstream)
    assert_close(*whole, *torch.autograd.grad(ops.rms_norm(x[-2:].detach(), weight).sum(), weight))


def test_softplus_gate():
    parameters = {"a_log": randn(64, dtype=FP32), "dt_bias": randn(64, dtype=FP32)}
    check_ends(partial(ops.softplus_gate, **parameters), randn(*rows_past(64)))


each_long_width = pytest.mark.parametrize("beyond", [-16, 4096], ids=["just under", "past"])


@each_long_width
def test_one_long_row_of_an_elementwise_op(beyond):
    check_ends(ops.softplus, randn(ELEMENTS + beyond))


@each_long_width
@pytest.mark.parametrize("op", ["softmax", "sparsemax", "cross_entropy"])
def test_one_long_row_that_is_masked_but_for_its_ends(op, beyond):
    x = torch.full((ELEMENTS + beyond,), -torch.inf, dtype=BF16, device=DEVICE)
    x[:2], x[-2:] = torch.tensor([[0.5, 0.25], [0.75, 1.0]], device=DEVICE)

    def of_last_class(x):
        return ops.cross_entropy(x, torch.tensor(len(x) - 1, device=DEVICE)).expand(4)

    check_ends(of_last_class if op == "cross_entropy" else getattr(ops, op), x.requires_grad_())


@pytest.mark.parametrize("heads", [(32, 128), (1024, 2)], ids=["elements", "heads of all tokens"])
def test_rope(heads):
    batch = rows_past(8, *heads)[0] * (2 if heads[1] == 2 else 1)
    q, k = randn(batch, heads[0], 8, heads[1]), randn(batch, 1, 8, heads[1])
    check_ends(partial(ops.rope, cos=randn(1, 8, heads[1], grad=False), sin=randn(1, 8, heads[1], grad=False)), q, k)


def test_attention_over_many_queries():
    batch, *shape = rows_past(4, 64, 128)
    check_ends(ops.attention, randn(batch, *shape), randn(batch, 1, *shape[1:]), randn(batch, 1, *shape[1:]))


def test_attention_over_many_keys():
    batch, *shape = rows_past(2, 1024, 128)
    attend = partial(ops.attention, window=300)
    check_ends(attend, randn(batch, 2, 16, 128), randn(batch, *shape), randn(batch, *shape))


def test_attention_at_the_end_of_one_long_sequence():
    q, k, v = randn(1, 1, 16, 128), *(randn(1, 1, *rows_past(128)) for _ in range(2))
    results = []
    for keys in ((k, v), [x[:, :, -64:].detach().requires_grad_() for x in (k, v)]):
        out = ops.attention(q, *keys, window=32)
        results.append([x[:, :, -64:].clone() for x in (out, *torch.autograd.grad(out, (q, *keys), out.detach()))])
    for pair in zip(*results, strict=True):
        assert_close(*pair)
    with torch.no_grad():
        assert_close(ops.decode_attention(q[:, :, -1:], k, v, window=32), results[1][0][:, :, -1:])


def test_attention_with_masks_and_sinks_that_are_spread_past_32_bits():
    def spread(x, dim):
        strides = list(x.stride())
        strides[dim] = ELEMENTS // (x.shape[dim] - 1) + 2
        return x.new_empty_strided(x.shape, strides).copy_(x)

    q, k, v = (randn(1, 4, 16, 64, grad=False) for _ in range(3))
    ranges = torch.stack([randint(4, 1, 16), 16 - randint(4, 1, 16)], 2).int()
    options = {"key_ranges": ranges, "padding_mask": randint(4, 1, 16) > 0, "sinks": randn(4, grad=False)}
    for name, x in options.items():
        far = ops.attention(q, k, v, **{name: spread(x, min(1, x.dim() - 1))})
        assert_close(far, ops.attention(q, k, v, **{name: x}))


@pytest.mark.parametrize("splits", [1, 2])
def test_decode_attention(splits):
    batch, *shape = rows_past(2, 1024, 128)
    q, k, v = randn(batch, 8, 1, 128, grad=False), *(randn(batch, *shape, grad=False) for _ in range(2))
    check_ends(partial(ops.decode_attention, splits=splits), q, k, v)


def test_partials_and_their_merge():
    batch, heads, splits, size = rows_past(16, 16, 128)
    q, k = randn(batch, heads, 1, size, grad=False), randn(batch, 1, 8, size, grad=False)

    def halves(q, k):
        outputs, lse = ops.decode_attention_partials(q, k, k, splits=splits)
        return outputs, ops.merge_attention(outputs, lse)

    check_ends(halves, q, k)


@pytest.mark.parametrize("many", ["rows", "heads"])
def test_attention_with_more_than_a_grids_second_axis_holds(many):
    def as_rows(function):
        if many == "rows":
            return function
        return lambda *x: function(*(each.transpose(0, 1) for each in x)).transpose(0, 1)

    q, k, v = (randn(MANY, 1, 8, 16) for _ in range(3))
    check_ends(as_rows(ops.attention), q, k, v)
    check_ends(as_rows(partial(ops.decode_attention, splits=2)), q.detach()[:, :, :1], k.detach(), v.detach())
    angles = {"cos": randn(1, 8, 16, grad=False), "sin": randn(1, 8, 16, grad=False)}
    check_ends(as_rows(lambda q: ops.rope(q, q.detach(), **angles)[0]), q)


def test_more_splits_than_a_grids_second_axis_holds():
    q, k, v = (randn(1, 1, length, 16, grad=False) for length in (1, 64 * MANY, 64 * MANY))
    assert_close(ops.decode_attention(q, k, v, splits=MANY), ops.decode_attention(q, k, v))


def test_rope_cached_and_its_caches():
    tokens, heads, size = rows_past(8, 128)
    k, table = randn(tokens, heads, size, grad=False), randn(99, size, grad=False)

    def rotated_and_cached(k, positions):
        caches = {name: torch.zeros_like(k, dtype=FP8) for name in ("k_cache", "v_cache")}
        slots = torch.arange(len(k), device=DEVICE).flip(0)
        return *ops.rope_cached(k, k, positions, table, v=k, slots=slots, **caches), *caches.values()

    check_ends(rotated_and_cached, k, randint(99, tokens))


def test_mla_rope_fp8():
    tokens, heads, size = rows_past(16, 64)
    q, k = randn(tokens, heads, size, grad=False), randn(tokens, size, grad=False)
    check_ends(partial(ops.mla_rope_fp8, table=randn(99, size, grad=False)), q, k, q, k, randint(99, tokens))


def test_cross_entropy():
    rows, classes = rows_past(32000)
    check_ends(partial(ops.cross_entropy, reduction="none"), randn(rows, classes), randint(classes, rows))


HEADS = {
    "row losses": partial(ops.linear_cross_entropy, reduction="none"),
    "summed loss": partial(ops.linear_cross_entropy, reduction="sum"),
    "log-probabilities": ops.token_logprobs,
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("large", ["logits", "hidden", "weight"])
def test_the_head(large, head):
    """Rows between the ends have no label if `hidden` is large, and classes between them are masked if `weight` is."""
    count = rows_past(2048)[0]
    rows, classes, width = {"logits": (count, 2048, 16), "hidden": (count, 4, 2048), "weight": (4, count, 2048)}[large]
    hidden, weight = randn(rows, width), randn(classes, width, grad=False).mul_(width**-0.5)
    labels, bias = randint(classes, rows), torch.zeros(classes, dtype=BF16, device=DEVICE)
    if large == "hidden":
        labels[2:-2] = -100
    if large == "weight":
        labels, bias[2:-2] = ends(torch.arange(classes, device=DEVICE)), -torch.inf
        weight.requires_grad_()

    def gradients(hidden, weight, labels, bias):
        total = HEADS[head](hidden, weight, labels, bias=bias).sum()
        return [ends(x) for x in torch.autograd.grad(total, [x for x in (hidden, weight) if x.requires_grad])]

    if large == "weight":
        few = hidden, ends(weight).requires_grad_(), torch.arange(4, device=DEVICE), ends(bias)
    else:
        few = ends(hidden).requires_grad_(), weight, ends(labels), bias
    for pair in zip(gradients(hidden, weight, labels, bias), gradients(*few), strict=True):
        assert_close(*pair)
