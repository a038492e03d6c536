"""The gated delta rule and the causal convolution. On a CPU, `tiles` gives the kernels a GPU's tiles."""

import pytest
import torch
import torch.nn.functional as F

from liger_patch import ops, registry
from liger_patch.kernels import tiles as tables
from liger_patch.testing.accuracy import assert_matches
from tests.calls import both_passes
from tests.support import BF16, DEVICE, FP16, FP32, ON_GPU, each_dtype, each_layout, exhaustive, laid_out, randn, tensor

pytestmark = pytest.mark.usefixtures("nan_in_fresh_memory")
DELTA_KERNELS = ["delta_solve", "delta_scan", "delta_scan_backward", "delta_gradients"]
DOCUMENTS = {
    "one": None,
    "on and beside the edges": (31, 1, 1, 30, 1, 1, 63, 2, 20),
    "single tokens": (1,) * 70 + (80,),
    "a long one between short ones": (3, 140, 7),
}


@pytest.fixture
def tiles(monkeypatch):
    return lambda name: ON_GPU or monkeypatch.setitem(tables.DELTA_TILES, "interpreter", tables.DELTA_TILES[name])


def ids_of(*rows):
    """Two ids take turns, since only the runs count."""
    return torch.stack([(torch.arange(len(row)) % 2).repeat_interleave(torch.tensor(row)) for row in rows]).to(DEVICE)


def operands(length, dtype=FP32, batch=1, heads=(1, 2), sizes=(128, 128), decay=0.1):
    q, k = (F.normalize(randn(batch, length, heads[0], sizes[0], grad=False), dim=-1).to(dtype) for _ in range(2))
    v, state = randn(batch, length, heads[1], sizes[1], dtype=dtype), randn(batch, heads[1], *sizes, scale=0.3)
    g, beta = (randn(batch, length, heads[1], grad=False).sigmoid() for _ in range(2))
    return [x.requires_grad_() for x in (q, k, v, -2 * decay * g, beta.to(dtype), state)]


def rule(ids=None, **options):
    def function(q, k, v, g, beta, state):
        settings = {"document_ids": ids, "initial_state": state, "return_state": True}
        return ops.gated_delta_rule(q, k, v, g, beta, **settings, **options)

    return function


def assert_rule_matches(inputs, ids=None, **options):
    """The fp32 results, which are the state and the gradient of `g`, are held to the precision of the products."""
    dtype, function = inputs[0].dtype, rule(ids, **options)

    def narrow(*given):
        return tuple(x.to(given[0].dtype) for x in function(*given))

    inputs = [x.detach().to(dtype).requires_grad_() for x in inputs]
    assert_matches(narrow, registry.references_only()(narrow), *inputs)


def token_by_token(q, k, v, g, beta, state, ids):
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    outputs = []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].exp() * (ids[:, t] == ids[:, max(t - 1, 0)])[:, None, None, None]
        update = beta[:, t, :, None] * (v[:, t] - (k[:, t, :, :, None] * state).sum(2))
        state = state + k[:, t, :, :, None] * update[:, :, None]
        outputs.append((q[:, t, :, :, None] * state).sum(2) * q.shape[3] ** -0.5)
    return torch.stack(outputs, 1), state


def test_the_reference_is_the_recurrence(backend):
    backend("torch")
    inputs = [x.detach().double().requires_grad_() for x in operands(150, batch=2, sizes=(8, 6))]
    ids = ids_of(DOCUMENTS["on and beside the edges"], (150,))
    torch.testing.assert_close(both_passes(rule(ids), *inputs), both_passes(token_by_token, *inputs, ids))


def test_a_key_that_comes_again_has_its_value_replaced(launched):
    k, v = tensor([[1.0, 0], [0, 1], [1, 0]])[None, :, None], tensor([[2.0], [3], [5]])[None, :, None]
    q, g = torch.ones_like(k), tensor([0, 0, 0.5]).add(tensor([1, 1, 0])).log()[None, :, None]
    out = ops.gated_delta_rule(q, k, v, g, torch.ones_like(g), scale=1)
    assert out.flatten().tolist() == pytest.approx([2, 5, 6.5]) and launched == DELTA_KERNELS[:2]


@pytest.mark.parametrize("documents", DOCUMENTS)
@pytest.mark.parametrize(("table", "dtype"), [("hopper", BF16), *exhaustive(("fp32", FP32), ("hopper", FP16))])
def test_each_tile_at_a_models_head_size(table, dtype, documents, tiles, launched):
    tiles("hopper, one sequence" if (table, documents) == ("hopper", "one") else table)
    assert_rule_matches(operands(150, dtype), DOCUMENTS[documents] and ids_of(DOCUMENTS[documents]))
    assert launched == [*DELTA_KERNELS, "attention_sum_groups"]


@pytest.mark.parametrize("decay", [0, 0.003, 30, 1e4], ids=["none", "weak", "strong", "total"])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_decay(decay, dtype, tiles):
    tiles("hopper" if dtype == BF16 else "interpreter")
    inputs = operands(130, dtype, decay=decay)
    if decay > 1:  # every third token keeps the state, so that weak decays follow strong ones
        inputs[3].data[:, ::3] = -0.01
    assert_rule_matches(inputs, ids_of((130,)))


@pytest.mark.parametrize(("heads", "sizes", "dtype"), [((2, 6), (24, 40), BF16), ((3, 3), (5, 3), FP32)])
@pytest.mark.parametrize("length", [1, 33])
def test_other_heads_and_rows_with_their_own_documents(length, heads, sizes, dtype, tiles):
    tiles("small")
    ids = ids_of((length,), (1,) * length, (length - length // 2, length // 2))
    assert_rule_matches(operands(length, dtype, 3, heads, sizes), ids, scale=0.7, normalize=True)


def test_keys_that_are_all_alike(tiles):
    """The worst case for the triangular system: no decay, a beta near 1, and every entry of it near 1."""
    tiles("hopper")
    q, k, v, g, beta, state = operands(128, BF16, decay=0)
    k = F.normalize(k[:, :1].float() + 0.1 * k.float(), dim=-1).to(BF16)
    inputs, function = (q, k, v, g, beta**0.1, state), rule(ids_of((128,)))
    ours, exact = (
        both_passes(each, *(x.detach().to(dtype).requires_grad_() for x in inputs))
        for each, dtype in ((function, BF16), (registry.references_only()(function), torch.float64))
    )
    assert all((a - b).norm() < 0.03 * b.norm() for a, b in zip(ours, exact, strict=True))


def test_nothing_crosses_a_documents_edge(tiles):
    tiles("hopper")
    *inputs, state = operands(150, BF16)
    out = rule(ids_of((40, 50, 60)))(*inputs, state)[0]
    *found, dstate = torch.autograd.grad(out[:, 40:90].float().square().sum(), [*inputs, state])
    assert not dstate.any() and all(x[:, 40:90].any() and not x[:, :40].any() and not x[:, 90:].any() for x in found)


@each_layout
def test_layouts(layout):
    inputs = operands(9, batch=2, sizes=(16, 16))
    torch.testing.assert_close(both_passes(rule(), *laid_out(layout, *inputs)), both_passes(rule(), *inputs))
    inputs = randn(2, 9, 32), randn(32, 4)
    both = (both_passes(ops.causal_conv, *each) for each in (laid_out(layout, *inputs), inputs))
    torch.testing.assert_close(*both)


@pytest.mark.gpu
@pytest.mark.parametrize("with_ids", [True, False])  # one sequence without them has a tile of its own
@pytest.mark.parametrize(("length", "heads", "decay"), [(65_536, (1, 2), 0), (4096, (16, 32), 0.02)])
def test_long_rows_and_all_of_a_models_heads(length, heads, decay, with_ids):
    ids = ids_of((length,) if decay == 0 else (1400, 212, 388, 597, 640, 305, 171, 383))
    assert_rule_matches(operands(length, BF16, heads=heads, decay=decay), ids if with_ids else None)


@each_dtype
@pytest.mark.parametrize(("channels", "taps", "activation"), [(256, 4, "silu"), *exhaustive((5, 3, None))])
def test_convolution(channels, taps, activation, dtype, launched):
    ids = ids_of((1, 1, 2, 3, 57, 6), (70,))

    def convolve(x, weight, bias, earlier):
        return ops.causal_conv(x, weight, bias, activation=activation, document_ids=ids, initial_state=earlier)

    shapes = (2, 70, channels), (channels, taps), (channels,), (2, taps - 1, channels)
    assert_matches(convolve, registry.references_only()(convolve), *(randn(*x, dtype=dtype) for x in shapes))
    assert launched == ["causal_conv", "causal_conv", "causal_conv_spread", "column_sums"]


@pytest.mark.parametrize("activation", ["silu", None])
def test_convolution_is_torchs_on_each_document(activation):
    x, weight, earlier = randn(1, 12, 5), randn(5, 3), randn(1, 6, 5)
    ours = ops.causal_conv(x, weight, activation=activation, document_ids=ids_of((4, 1, 7)), initial_state=earlier)
    documents = torch.cat([earlier, x], 1).mT.split((10, 1, 7), 2)
    expected = torch.cat([F.conv1d(F.pad(each, (2, 0)), weight[:, None], groups=5) for each in documents], 2).mT[:, 6:]
    torch.testing.assert_close(ours, F.silu(expected) if activation else expected)


def test_what_the_kernels_lack_runs_on_torch(backend, launched, caplog):
    backend("auto" if ON_GPU else "interpret")
    ops.gated_delta_rule(*operands(3, sizes=(16, 129))[:5])
    ops.causal_conv(randn(1, 3, 4), randn(4, 9))
    assert not launched and "huge_head" in caplog.text and "many_taps" in caplog.text
