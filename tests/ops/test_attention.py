import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from liger_patch import hardware, ops, reference
from liger_patch.kernels.attention import forward_pass
from liger_patch.testing.accuracy import assert_matches
from tests.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    ON_GPU,
    each_dtype,
    each_layout,
    exhaustive,
    laid_out,
    randint,
    randn,
    tensor,
)

LENGTH = 420 if ON_GPU else 150  # past three tiles, and a multiple of none


def inputs(queries=LENGTH, keys=None, heads=(4, 2), size=64, dtype=BF16, batch=2):
    shapes = [(queries, heads[0]), (keys or queries, heads[1]), (keys or queries, heads[1])]
    return [randn(batch, *shape, size, dtype=dtype).transpose(1, 2).detach().requires_grad_() for shape in shapes]


def written_out(q, k, v, sinks=None, *, causal=True, scale=None, window=None, softcap=None, **masks):
    """The reference, given masks that are worked out here one query at a time."""
    ranges = masks.get("key_ranges")
    if (ids := masks.get("document_ids")) is not None:
        places = [[(row == each).nonzero() for each in row[-q.shape[2] :]] for row in ids.cpu()]
        ranges = tensor([[[int(p.min()), int(p.max()) + 1] for p in row] for row in places])
    real = masks["padding_mask"].bool() if "padding_mask" in masks else None
    return reference.attention(q, k, v, scale or q.shape[3] ** -0.5, causal, window, softcap, sinks, ranges, real)


def check(q, k, v, sinks=None, **options):
    assert_matches(
        lambda *x: ops.attention(*x[:3], sinks=x[3], **options), partial(written_out, **options), q, k, v, sinks
    )


def documents():
    cuts = tensor([[1, 70, 71, LENGTH - 3], [64, 128, LENGTH, LENGTH]])
    return (torch.arange(LENGTH, device=DEVICE)[None, :, None] >= cuts[:, None]).sum(2)


def padding(*spans):
    position = torch.arange(LENGTH, device=DEVICE)
    return torch.stack([(position >= start) & (position < end) for start, end in spans])


MASKS = {
    "not causal": lambda: {"causal": False},
    "window of two": lambda: {"window": 2},
    "window": lambda: {"window": LENGTH - 30},
    "short window": lambda: {"window": 65},
    "window both ways": lambda: {"window": 40, "causal": False},
    "documents": lambda: {"document_ids": documents()},
    "documents both ways": lambda: {"document_ids": documents(), "causal": False},
    "left and right padding": lambda: {"padding_mask": padding((70, LENGTH), (0, 33)).long()},
    "a row of padding alone": lambda: {"padding_mask": padding((0, 0), (0, LENGTH)), "causal": False},
    "padding with holes": lambda: {"padding_mask": randint(3, 2, LENGTH) > 0},
    "any ranges": lambda: {"key_ranges": randint(LENGTH + 20, 2, LENGTH, 2) - 10, "causal": False},
    "wide ranges but one": lambda: {
        "key_ranges": tensor([[[0, LENGTH]] * 100 + [[5, 9]] + [[0, LENGTH]] * (LENGTH - 101)] * 2),
        "causal": False,
    },
    "all together": lambda: {"document_ids": documents(), "padding_mask": padding((3, 140), (0, 99)), "window": 50},
}


@each_dtype
@pytest.mark.parametrize("size", [8, 64, 96, 128, 256])
def test_causal(size, dtype, launched):
    check(*inputs(size=size, dtype=dtype, batch=1))
    assert set(launched) >= {"attention_forward", "attention_dq", "attention_dkv"}


@pytest.mark.parametrize("dtype", [FP32, *exhaustive(BF16)], ids=["fp32", "bf16"])
@pytest.mark.parametrize("mask", MASKS)
def test_masks(mask, dtype):
    check(*inputs(dtype=dtype), **MASKS[mask]())


@pytest.mark.parametrize("size", [128, 256])
def test_documents_at_the_larger_head_sizes(size):
    check(*inputs(size=size), document_ids=documents(), softcap=2.0)


@pytest.mark.parametrize("processors", [1, 1000], ids=["a program a group", "a program a head"])
@pytest.mark.parametrize("heads", [(3, 3), (6, 2), (35, 1)])
def test_grouped_heads(heads, processors, monkeypatch):
    found = hardware.of(torch.device(DEVICE))
    monkeypatch.setattr(
        hardware, "pretended", hardware.Hardware(found.vendor, found.arch, found.shared_memory, processors)
    )
    check(*inputs(70, heads=heads, batch=1))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("queries", "keys"), [(2, 2), (1, 130), (40, 130), (130, 40)])
def test_the_last_query_sits_at_the_last_key(queries, keys, causal):
    check(*inputs(queries, keys), causal=causal)
    check(*inputs(queries, keys), causal=causal, window=33)


@each_dtype
@pytest.mark.parametrize("softcap", [1.0, 50.0])
def test_softcap(softcap, dtype):
    check(*inputs(dtype=dtype, batch=1), softcap=softcap, scale=0.3)


@each_dtype
def test_sinks_and_their_gradient(dtype):
    check(*inputs(dtype=dtype), randn(4, dtype=dtype, scale=3), window=60, padding_mask=padding((9, LENGTH), (0, 99)))


def test_a_sink_of_minus_infinity_is_no_sink():
    q, k, v = inputs(40)
    assert torch.equal(ops.attention(q, k, v, sinks=tensor([-math.inf] * 4)), ops.attention(q, k, v))


@pytest.mark.parametrize("function", [ops.attention, written_out])
def test_no_keys_and_a_sink_of_minus_infinity_give_a_gradient_of_zero(function):
    (q, k, v), sinks = inputs(3), tensor([-math.inf] * 4).requires_grad_()
    function(q, k[:, :, :0], v[:, :, :0], sinks=sinks).sum().backward()
    assert sinks.grad.tolist() == [0] * 4


def test_a_window_of_one_is_the_querys_own_position():
    q, k, v = inputs(heads=(2, 2))
    assert torch.equal(ops.attention(q, k, v, window=1), v)


def test_a_query_with_no_key_gives_zeros():
    q, k, v = inputs(3)
    assert not ops.attention(q, k[:, :, :0], v[:, :, :0]).any()
    assert not ops.attention(*inputs(dtype=FP16), padding_mask=padding((70, LENGTH), (0, 0)))[:, :, :70].any()


@each_layout
def test_strided_inputs(layout):
    check(*laid_out(layout, *inputs(40)))


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=["fp32", "bf16"])
def test_an_expanded_upstream_gradient(dtype):
    q, k, v = inputs(9, dtype=dtype)
    out = ops.attention(q, k, v)
    expanded = torch.autograd.grad(out.sum(), (q, k, v), retain_graph=True)
    assert all(map(torch.equal, expanded, torch.autograd.grad(out, (q, k, v), torch.ones_like(out))))


def test_the_reference_is_torchs_attention():
    q, k, v = inputs(40, dtype=FP32)
    torch.testing.assert_close(
        written_out(q, k, v), F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    )


@pytest.mark.parametrize("mask", MASKS)
def test_the_sdpa_fallback(mask, request):
    ops.pin("attention", "torch_sdpa")
    request.addfinalizer(lambda: ops.pin("attention", None))
    check(*inputs(), **MASKS[mask]())


@pytest.mark.skipif(ON_GPU, reason="counts the interpreter's loads")
def test_tiles_outside_the_mask_are_skipped(monkeypatch):
    steps, extend = [], forward_pass.extend_softmax
    monkeypatch.setattr(forward_pass, "extend_softmax", lambda *args: (steps.append(1), extend(*args))[1])
    ops.attention(*inputs(256, heads=(1, 1), batch=1), window=32)
    assert len(steps) == 2 + 3 * 3  # of 32 tiles of 64 queries by 32 keys


@pytest.mark.parametrize("shift", [1, 8])
def test_inputs_that_start_off_a_16_byte_line_or_are_expanded(shift):
    q, k, v = inputs(70)
    check(q, k, v)  # the binary for aligned inputs must not be reused
    q, k = (
        F.pad(x.detach().transpose(1, 2).flatten(), (shift, 0))[shift:].view(2, 70, -1, 64).transpose(1, 2)
        for x in (q, k)
    )
    check(q.requires_grad_(), k.requires_grad_(), v)
    check(q, k, v[:1].detach().expand(2, -1, -1, -1))
