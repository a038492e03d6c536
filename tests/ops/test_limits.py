"""Each limit in docs/ops.md: served by the kernel, served by plain torch, or refused before any launch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from liger_patch import ops, reference
from liger_patch.kernels import indices, rows
from liger_patch.kernels.launcher import cdiv, launch
from liger_patch.kernels.rows import element_tile, group_tile
from liger_patch.ops._attention import LARGEST_COUNT, LARGEST_HEAD
from liger_patch.ops._dispatch import WIDEST_ROW
from liger_patch.testing import targets
from liger_patch.testing.accuracy import assert_matches
from tests import calls
from tests.support import BF16, DEVICE, FP16, ON_GPU, randint, randn, tensor
from tests.test_other_gpus import compiling

WIDE = 40001


def frozen(*shape):
    return randn(*shape, grad=False)


def repeated(*shape):
    """Any size, in four bytes."""
    return frozen(1).expand(shape)


LONG_CALLS = {
    "softmax": lambda: (randn(2, WIDE, dtype=BF16),),
    "sparsemax": lambda: (randn(2, WIDE, dtype=BF16),),
    **{
        op: partial(calls.ARGUMENTS[op], 5, BF16)
        for op in ("softplus_gate", "rope", "rope_cached", "mla_rope_fp8", "cross_entropy", "token_logprobs")
    },
}


@pytest.mark.parametrize("op", LONG_CALLS)
def test_64_bit_indices_give_the_same_results(op, monkeypatch):
    arguments = LONG_CALLS[op]()
    short = calls.both_passes(getattr(ops, op), *arguments)
    monkeypatch.setattr(indices, "MOST_IN_32_BITS", 0)
    torch.testing.assert_close(calls.both_passes(getattr(ops, op), *arguments), short)


@pytest.mark.skipif(ON_GPU, reason="the test above compiles them there")
@pytest.mark.parametrize("op", LONG_CALLS)
def test_64_bit_indices_compile(op, monkeypatch):
    monkeypatch.setattr(indices, "MOST_IN_32_BITS", 0)
    with compiling("sm_90") as kernels:
        calls.both_passes(getattr(ops, op), *LONG_CALLS[op](), **{"return_argmax": True} if "token" in op else {})
    assert all(kernel.asm["cubin"] for kernel in kernels)


@triton.jit
def last_tiles(out, count, last):
    _, rows = group_tile(last, count, 16)
    _, columns, _ = element_tile(1, count, 1, 16)
    tl.store(out + 2 * tl.program_id(0), tl.min(rows))
    tl.store(out + 2 * tl.program_id(0) + 1, tl.min(columns))


def test_tiles_cover_a_count_just_below_two_to_the_31():
    count, out = 2**31 - 1, tensor([0] * 4)
    launch(last_tiles, 2, out.device, out, count, cdiv(count, 16) - 1)
    assert out.tolist() == [count // 16 * 16, 0, count // 16 * 16, 16]


@pytest.mark.parametrize("op", ["softmax", "sparsemax"])
def test_more_groups_than_a_grid_holds_share_programs(op, monkeypatch):
    monkeypatch.setattr(rows, "MOST_PROGRAMS", 8)
    x = randn(9, 30, 2)
    assert rows.along(1, x)[:2] == (2, 9)
    assert_matches(partial(getattr(ops, op), dim=1), partial(getattr(reference, op), dim=1), x)


def heads(size):
    return [frozen(1, 1, length, size) for length in (1, 3, 3)]


def mla(rotary=2, q_nope=2, k_nope=2):
    parts = (frozen(1, 1, size) for size in (rotary, rotary, q_nope, k_nope))
    return *parts, tensor([0]), frozen(1, rotary)


def cached(size=2, v_size=2):
    caches = {"k_cache": frozen(1, 1, size), "v_cache": frozen(1, 1, v_size), "slots": tensor([0])}
    q, k, v = (frozen(1, 1, each) for each in (size, size, v_size))
    return *ops.rope_cached(q, k, tensor([0]), frozen(1, 2), v=v, **caches), caches["v_cache"]


TOO_WIDE, TOO_LARGE = WIDEST_ROW + 2, LARGEST_HEAD + 1
ON_PLAIN_TORCH = {
    "layer_norm": ("huge_row", lambda: ops.layer_norm(frozen(1, TOO_WIDE))),
    "rms_norm": ("huge_row", lambda: ops.rms_norm(frozen(1, TOO_WIDE), None)),
    "rope": ("huge_row", lambda: ops.rope(*[frozen(1, 1, 1, TOO_WIDE)] * 2, *[frozen(1, 1, 2)] * 2)),
    "rope_cached": ("huge_row", lambda: cached(size=TOO_WIDE)),
    "rope_cached, v": ("huge_row", lambda: cached(v_size=TOO_WIDE)),
    **{
        f"mla_rope_fp8, {part}": ("huge_row", lambda part=part: ops.mla_rope_fp8(*mla(**{part: TOO_WIDE})))
        for part in ("rotary", "q_nope", "k_nope")
    },
    "attention": ("huge_head", lambda: ops.attention(*heads(TOO_LARGE))),
    "decode_attention": ("huge_head", lambda: ops.decode_attention(*heads(TOO_LARGE))),
    "merge_attention": ("huge_head", lambda: ops.merge_attention(frozen(1, 1, 2, TOO_LARGE), frozen(1, 1, 2))),
}


@pytest.mark.parametrize("call", ON_PLAIN_TORCH)
def test_past_a_kernels_widest_plain_torch_serves(call, backend, launched):
    (trait, run), results = ON_PLAIN_TORCH[call], []
    for name in ("auto" if ON_GPU else "interpret", "torch"):
        backend(name)
        torch.manual_seed(0)
        results.append(run())
    torch.testing.assert_close(*results)
    backend("triton")
    with targets.pretending("sm_90"), pytest.raises(RuntimeError, match=f"triton does not handle: {trait}"):
        run()
    assert not launched


PAST = LARGEST_COUNT + 1
TOO_MANY = {
    "keys": lambda: ops.attention(repeated(1, 1, 1, 1), *[repeated(1, 1, PAST, 1)] * 2),
    "rows": lambda: ops.attention(*[repeated(PAST, 1, 1, 1)] * 3),
    "cached keys": lambda: ops.decode_attention(repeated(1, 1, 1, 1), *[repeated(1, 1, PAST, 1)] * 2),
    "splits": lambda: ops.decode_attention(*heads(1), splits=PAST // 64),
    "merged rows": lambda: ops.merge_attention(repeated(PAST, 1, 1, 1), repeated(PAST, 1, 1)),
}


@pytest.mark.parametrize("call", TOO_MANY)
def test_counts_past_32_bits_never_reach_the_attention_kernels(call, backend, launched):
    backend("triton")
    with targets.pretending("sm_90"), pytest.raises(RuntimeError, match="triton does not handle: huge_count"):
        TOO_MANY[call]()
    assert not launched


def test_a_window_beyond_int64_is_no_window():
    q, k, v = heads(16)
    assert torch.equal(ops.decode_attention(q, k, v, window=2**70), ops.decode_attention(q, k, v))


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("softcap", [1e4, 1e9])
def test_a_loose_cap_leaves_16_bit_logits_as_they_are(softcap, dtype):
    logits, labels = randn(8, 50, dtype=dtype, grad=False), randint(50, 8)
    exact = F.cross_entropy(logits.double(), labels, reduction="none").float()
    identity = torch.eye(8, dtype=dtype, device=DEVICE)
    for losses in (
        ops.cross_entropy(logits, labels, softcap=softcap, reduction="none"),
        ops.linear_cross_entropy(identity, logits.T, labels, softcap=softcap, reduction="none"),
        -ops.token_logprobs(identity, logits.T, labels, softcap=softcap),
    ):
        torch.testing.assert_close(losses, exact)


def test_a_head_with_no_classes_has_no_label_to_learn():
    hidden, weight = randn(3, 8, dtype=BF16), randn(0, 8, dtype=BF16)
    (loss := ops.linear_cross_entropy(hidden, weight, tensor([-100] * 3), reduction="sum")).backward()
    assert loss == 0 and not hidden.grad.any()
    with pytest.raises(ValueError, match="labels holds 0"):
        ops.linear_cross_entropy(hidden, weight, tensor([0] * 3))


def test_a_bad_position_is_flagged_when_k_has_no_heads():
    q, k, table, errors = frozen(2, 3, 8), frozen(2, 0, 8), frozen(5, 8), tensor([0, 0], torch.int32)
    ops.rope_cached(q, k, tensor([0, 5]), table, errors=errors[:1])
    ops.mla_rope_fp8(q, k, q, k, tensor([0, 5]), table, errors=errors[1:])
    assert errors.tolist() == [1, 1]


def test_values_far_wider_than_their_keys_reach_the_cache():
    v, v_cache, k = frozen(1, 1, 4096), frozen(1, 1, 4096), frozen(1, 1, 2)
    ops.rope_cached(k, k, tensor([0]), frozen(1, 2), v=v, k_cache=k.clone(), v_cache=v_cache, slots=tensor([0]))
    assert torch.equal(v_cache, v)
