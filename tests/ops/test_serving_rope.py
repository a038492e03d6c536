import pytest
import torch

from liger_patch import ops, reference
from liger_patch.testing import targets
from liger_patch.testing.accuracy import assert_accurate, assert_matches
from tests.support import BF16, DEVICE, FP32, each_dtype, each_layout, laid_out, randint, randn, tensor

FP8 = torch.float8_e4m3fn
each_pairing = pytest.mark.parametrize("interleaved", [False, True])


@pytest.fixture(params=["kernel", "reference"])
def either(request, backend, launched):
    if request.param == "reference":
        backend("torch")
    yield
    assert bool(launched) == (request.param == "kernel")


def inputs(tokens=5, size=16, rotary=16, dtype=FP32):
    q, k = (randn(tokens, heads, size, dtype=dtype, grad=False) for heads in (6, 2))
    return q, k, randint(40, tokens), randn(50, rotary, grad=False)


def expected(q, k, positions, table, interleaved=False):
    """By way of the training op's reference, which is checked against transformers."""
    halves = table[positions].to(torch.promote_types(q.dtype, FP32)).chunk(2, -1)
    cos, sin = ((t.repeat_interleave(2, -1) if interleaved else t.repeat(1, 2))[None] for t in halves)
    rotated = reference.rope(q.transpose(0, 1)[None], k.transpose(0, 1)[None], cos, sin, interleaved)
    return tuple(x[0].transpose(0, 1).to(q.dtype) for x in rotated)


def assert_quantised(ours, values):
    """`ours` is the e4m3 value nearest to `values`, allowing them an fp32 rounding error."""
    exact = values.double().clamp(-448, 448)
    assert ours.dtype == FP8
    assert ((ours.double() - exact).abs() <= (exact.to(FP8).double() - exact).abs() + 1e-5 * values.abs().max()).all()


@each_dtype
@each_pairing
@pytest.mark.parametrize(("size", "rotary"), [(128, 128), (80, 20)])
def test_rotation(size, rotary, interleaved, dtype, either):
    assert_matches(
        lambda *x: ops.rope_cached(*x, interleaved=interleaved),
        lambda *x: expected(*x, interleaved),
        *inputs(37, size, rotary, dtype),
    )


@each_pairing
def test_flat_slices_of_one_projection_rotate_in_place(interleaved, either):
    q, k, positions, table = inputs(rotary=8)
    fused = torch.cat([q.flatten(1), k.flatten(1), k.flatten(1)], 1)
    flat_q, flat_k, v = fused.split([96, 32, 32], 1)
    options = {"head_size": 16, "interleaved": interleaved, "offsets": tensor([3] * 5, torch.int32)}
    out = ops.rope_cached(flat_q, flat_k, (positions - 3).int(), table, out=(flat_q, flat_k), **options)
    assert out[0] is flat_q and torch.equal(v, k.flatten(1))
    torch.testing.assert_close(out, tuple(x.flatten(1) for x in expected(q, k, positions, table, interleaved)))


@each_layout
def test_strided_inputs(layout):
    q, k, positions, table = inputs()
    q, k, table = laid_out(layout, q, k, table)
    assert_matches(ops.rope_cached, expected, q, k, positions.repeat_interleave(2)[::2], table)


def test_zero_tokens():
    assert [x.shape for x in ops.rope_cached(*inputs(0))] == [(0, 6, 16), (0, 2, 16)]


@pytest.mark.parametrize("shape", [(8,), (2, 4)], ids=["flat", "paged"])
@pytest.mark.parametrize("cache_dtype", [FP32, FP8])
def test_cache_write(cache_dtype, shape, either):
    (q, k, positions, table), v = inputs(rotary=8), randn(5, 2, 24, scale=100, grad=False)
    k_cache, v_cache = (torch.ones(*shape, 2, size, device=DEVICE).to(cache_dtype) for size in (16, 24))
    cache = {"v": v, "k_cache": k_cache, "v_cache": v_cache, "k_scale": 0.5, "v_scale": tensor([0.25])}
    _, rotated = ops.rope_cached(q, k, positions, table, slots=tensor([7, -1, 0, 4, -5]), **cache)
    for stored, values in ((k_cache, rotated * 2), (v_cache, v * 4)):
        wanted = torch.ones_like(stored, dtype=FP32).view(8, 2, -1)
        wanted[[7, 0, 4]] = values[[0, 2, 3]]
        (assert_quantised if cache_dtype == FP8 else torch.testing.assert_close)(stored.view(8, 2, -1), wanted)


@pytest.mark.parametrize(("position", "slot", "named"), [(50, 0, "positions holds 50"), (-1, 0, "-1"), (0, 4, "slots")])
def test_an_index_out_of_range_raises_before_anything_is_written(position, slot, named):
    (q, k, _, table), cache = inputs(2), torch.zeros(4, 2, 16, device=DEVICE)
    before = q.clone()
    with pytest.raises(ValueError, match=named):
        ops.rope_cached(q, k, tensor([1, position]), table, out=(q, k), k_cache=cache, slots=tensor([1, slot]))
    assert torch.equal(q, before) and not cache.any()


@pytest.mark.parametrize(("position", "slot", "flag"), [(0, 0, 0), (2**40, 0, 1), (-1, 0, 1), (0, 4, 2), (50, 5, 3)])
def test_with_a_flag_it_is_reported_and_nothing_strays(position, slot, flag, either):
    (q, k, _, table), errors = inputs(2), tensor([0], torch.int32)
    guarded = torch.zeros(2, 12, 2, 16, device=DEVICE)
    cache = {"v": k, "k_cache": guarded[0, 4:8], "v_cache": guarded[1, 4:8], "slots": tensor([1, slot])}
    rotated, _ = ops.rope_cached(q, k, tensor([1, position]), table, errors=errors, **cache)
    assert errors.item() == flag
    assert rotated.isnan().flatten(1).all(1).tolist() == [False, bool(flag & 1)]
    assert guarded.flatten(2).any(2).nonzero()[:, 1].tolist() == ([5] if flag else [4, 5]) * 2


@pytest.mark.gpu
def test_capture_in_a_graph():
    (q, k, positions, table), errors, graph = inputs(), tensor([0], torch.int32), torch.cuda.CUDAGraph()
    ops.rope_cached(q, k, positions, table, errors=errors)
    with torch.cuda.graph(graph):
        out = ops.rope_cached(q, k, positions, table, errors=errors)
        with pytest.raises(ValueError, match="pass `errors`"):
            ops.rope_cached(q, k, positions, table)
    positions += 1
    graph.replay()
    torch.testing.assert_close(out, expected(q, k, positions, table))


def mla_inputs(k_heads, dtype=BF16, tokens=9):
    shapes = [(5, 64), (*k_heads, 64), (5, 96), (*k_heads, 512)]
    return (
        *(randn(tokens, *s, dtype=dtype, scale=60, grad=False) for s in shapes),
        randint(50, tokens),
        inputs(rotary=64)[3],
    )


@each_dtype
@each_pairing
@pytest.mark.parametrize("k_heads", [(), (2,)])
def test_mla_rotates_scales_and_saturates(k_heads, interleaved, dtype, either):
    q_rope, k_rope, q_nope, k_nope, positions, table = arguments = mla_inputs(k_heads, dtype)
    ours = ops.mla_rope_fp8(*arguments, q_scale=3.0, kv_scale=tensor(0.5), interleaved=interleaved)
    q, k = expected(q_rope.double(), k_rope.double().view(9, -1, 64), positions, table, interleaved)
    for result, values in zip(ours, (q * 3, k.view(k_rope.shape) / 2, q_nope.double() * 3, k_nope / 2), strict=True):
        assert_quantised(result, values)
    assert ours[0].float().max() == 448


def test_mla_is_one_launch_into_slices_of_the_callers_tensors(launched):
    arguments, q, k = mla_inputs(()), *(torch.zeros(9, *s, device=DEVICE, dtype=FP8) for s in ((5, 160), (576,)))
    out = (q[..., 96:], k[..., 512:], q[..., :96], k[..., :512])
    ops.mla_rope_fp8(*arguments, out=out, dependent_launch=True)
    assert launched == ["mla_rope_quantise"]
    for ours, fresh in zip(out, ops.mla_rope_fp8(*arguments), strict=True):
        assert_accurate(ours, fresh, fresh)


def test_mla_reports_a_position_out_of_range():
    *parts, positions, table = mla_inputs(())
    with pytest.raises(ValueError, match="positions holds"):
        ops.mla_rope_fp8(*parts, positions + 50, table)
    ops.mla_rope_fp8(*parts, positions + 50, table, errors=(errors := tensor([0], torch.int32)))
    assert errors.item() == 1


def test_a_gpu_without_fp8_is_named():
    with targets.pretending("sm_80"), pytest.raises(ValueError, match=r"sm_80\) has no FP8"):
        ops.mla_rope_fp8(*mla_inputs(()))


def test_autograd_notices_a_rotation_in_place():
    (q, k, positions, table), weight = inputs(), randn(16)
    product = (weight * q).sum()
    ops.rope_cached(q, k, positions, table, out=(q, k))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
