import math
from functools import partial

import pytest
import torch

from liger_patch import ops, reference
from liger_patch.testing.accuracy import assert_matches
from tests.support import BF16, FP32, each_dtype, each_layout, laid_out, randn, tensor

KEYS = 200


def inputs(heads=(8, 2), size=64, dtype=BF16):
    shapes = [(heads[0], 1), (heads[1], KEYS), (heads[1], KEYS)]
    return [randn(3, *shape, size, dtype=dtype, grad=False) for shape in shapes]


def row_by_row(q, k, v, spans, softcap=None, sinks=None):
    rows = [(q[b : b + 1], k[b : b + 1, :, lo:hi], v[b : b + 1, :, lo:hi]) for b, (lo, hi) in enumerate(spans)]
    return torch.cat([reference.attention(*row, q.shape[3] ** -0.5, False, None, softcap, sinks) for row in rows])


WHOLE = [(0, KEYS)] * 3
# The options, and the keys that each row then sees.
VARIANTS = {
    "softcap": (lambda: {"softcap": 1.0}, WHOLE),
    "window": (lambda: {"window": 70}, [(130, KEYS)] * 3),
    "sinks": (lambda: {"sinks": randn(8, scale=4, grad=False)}, WHOLE),
    "position": (lambda: {"position": 99, "window": 10}, [(90, 100)] * 3),
    "lengths": (lambda: {"lengths": tensor([1, 0, 999])}, [(0, 1), (0, 0), (0, KEYS)]),
    "starts": (lambda: {"starts": tensor([-4, 77, 300], torch.int32)}, [(0, KEYS), (77, KEYS), (0, 0)]),
    "all together": (
        lambda: {
            "starts": tensor([0, 100, 5]),
            "lengths": tensor([200, 150, 5]),
            "position": tensor([170, 160, 20]),
            "window": 130,
            "softcap": 2.0,
            "sinks": randn(8, scale=4, grad=False),
        },
        [(41, 171), (100, 150), (0, 0)],
    ),
}


@each_dtype
@pytest.mark.parametrize("size", [4, 8, 16, 32, 64, 96, 128, 256])
def test_head_sizes(size, dtype, launched):
    assert_matches(
        partial(ops.decode_attention, splits=2), partial(row_by_row, spans=WHOLE), *inputs(size=size, dtype=dtype)
    )
    assert launched == ["decode_partials", "decode_merge"]


@pytest.mark.parametrize("heads", [(2, 2), (7, 1), (40, 2)])
def test_groups(heads):
    assert_matches(ops.decode_attention, partial(row_by_row, spans=WHOLE), *inputs(heads))


@pytest.mark.parametrize(("name", "splits"), [(None, 1), (None, 3), (None, 67), ("torch", None)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(variant, name, splits, backend):
    if name:
        backend(name)
    options, spans = VARIANTS[variant][0](), VARIANTS[variant][1]
    exact = partial(row_by_row, spans=spans, softcap=options.get("softcap"), sinks=options.get("sinks"))
    assert_matches(partial(ops.decode_attention, splits=splits, **options), exact, *inputs(dtype=FP32))


def test_the_two_halves(launched):
    options, (q, k, v) = VARIANTS["all together"][0]() | {"splits": 4}, inputs(dtype=FP32)
    partials = partial(ops.decode_attention_partials, **options)
    assert_matches(partials, partial(reference.decode_attention_partials, scale=0.125, **options), q, k, v)
    outputs, lse = partials(q, k, v)
    assert (lse[:, :, 3] == -math.inf).all() and not outputs[:, :, 3].any()
    outputs[:, :, 3] = math.nan
    assert_matches(ops.merge_attention, reference.merge_attention, outputs, lse)
    torch.testing.assert_close(ops.merge_attention(outputs, lse), ops.decode_attention(q, k, v, **options))


def test_the_reference_too_ignores_fresh_memory(backend):
    backend("torch")
    q, k, v = inputs()
    k[:, :, 90:], v[:, :, 90:] = math.nan, math.nan
    outputs, _ = ops.decode_attention_partials(q, k, v, lengths=tensor([90] * 3))
    assert outputs.isfinite().all() and ops.decode_attention(q, k, v, position=89).isfinite().all()


def test_what_lies_outside_a_rows_keys_is_never_read():
    q, k, v = inputs()
    clean = ops.decode_attention(q, k[:, :, 10:90], v[:, :, 10:90], splits=2)
    for x in (k, v):
        x[:, :, :10], x[:, :, 90:] = math.nan, math.nan
    assert torch.equal(
        ops.decode_attention(q, k, v, starts=tensor([10] * 3), lengths=tensor([90] * 3), splits=2), clean
    )


@each_layout
def test_strided_inputs(layout):
    assert_matches(ops.decode_attention, partial(row_by_row, spans=WHOLE), *laid_out(layout, *inputs()))


@pytest.mark.gpu
def test_a_captured_graph_follows_the_lengths():
    (q, k, v), lengths, graph = inputs(), tensor([5, 6, 7]), torch.cuda.CUDAGraph()
    ops.decode_attention(q, k, v, lengths=lengths, splits=3)
    with torch.cuda.graph(graph):
        out = ops.decode_attention(q, k, v, lengths=lengths, splits=3)
    lengths += 150
    graph.replay()
    assert_matches(lambda *_: out, partial(row_by_row, spans=[(0, 155), (0, 156), (0, 157)]), q, k, v)
