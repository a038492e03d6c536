"""What a step computes, on the kernel and on its twin."""

import pytest
import torch

from liger_patch.optim import AdamW
from liger_patch.reference import adamw as twin
from liger_patch.testing import targets
from tests.optim.common import (
    assert_close,
    assert_same_bits,
    drawn,
    everything,
    give_gradients,
    members,
    parameters,
    train,
)
from tests.support import BF16, DEVICE, FP16, FP32, LAYOUTS, ON_GPU, each_layout
from tests.test_other_gpus import compiling, each_target


@pytest.fixture(params=["kernel", "twin"])
def each_path(request, backend, launched):
    if request.param == "twin":
        backend("torch")
    yield
    assert ("adamw_update" in launched) == (request.param == "kernel")


def test_groups_schedules_and_missing_gradients_as_in_torch(each_path):
    def run(kind):
        a, b, c, d = parameters()
        second = {"params": [c, d], "lr": torch.tensor(0.03), "eps": 0.1, "weight_decay": 0.3, "maximize": True}
        optimizer = kind([{"params": [a, b]}, second], lr=0.01, betas=(0.8, 0.9), foreach=False)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2], 10)  # it changes beta1 too
        for step in range(6):
            give_gradients(optimizer, step)
            a.grad, d.grad = None if step in (0, 3) else a.grad, None if step == 4 else d.grad
            assert optimizer.step(lambda: torch.is_grad_enabled() and 5) == 5
            schedule.step()
        optimizer.add_param_group({"params": parameters(shapes=[(5,)])})
        return train(optimizer, [6])

    assert_close(run(AdamW), run(torch.optim.AdamW))


@pytest.mark.parametrize("limit", [0.5, 1e4])
def test_clipping_as_in_torch(limit, each_path):
    stock, norms = torch.optim.AdamW(parameters(), eps=1e-3), []
    train(stock, range(2), lambda: norms.append(torch.nn.utils.clip_grad_norm_(members(stock), limit)))
    ours = train(AdamW(parameters(), eps=1e-3, max_grad_norm=limit), range(2))
    assert_close(ours, stock)
    torch.testing.assert_close(ours.grad_norm, norms[-1], rtol=1e-5, atol=0)
    torch.testing.assert_close(torch.nn.utils.get_total_norm([p.grad for p in members(ours)]), norms[-1])


@pytest.mark.parametrize(("dtype", "unit"), [(BF16, 2**-7), (FP16, 2**-11), (torch.float64, 1e-12)])
def test_other_dtypes_round_once(dtype, unit, launched):
    exact = torch.optim.AdamW([p.detach().double() for p in parameters(dtype)], lr=0.1)
    ours = train(AdamW(parameters(dtype), lr=0.1), [0])
    found = [x.double() for x in everything(ours)]
    torch.testing.assert_close(found, [x.double() for x in everything(train(exact, [0]))], rtol=unit, atol=unit / 1e3)
    assert launched == ([] if dtype == torch.float64 else ["adamw_update"])


@pytest.mark.skipif(ON_GPU, reason="needs no GPU, and the machines without one run it")
def test_a_gpus_tiles_give_the_same_bits():
    with targets.pretending("sm_90"):
        tiled = train(AdamW(parameters(BF16, [(5555,), (3,)]), max_grad_norm=1e4), [0])
    expected = train(AdamW(parameters(BF16, [(5555,), (3,)]), max_grad_norm=1e4), [0])
    assert_same_bits(tiled, expected)
    torch.testing.assert_close(tiled.grad_norm, expected.grad_norm)


def test_the_twin_draws_the_kernels_bits(backend, monkeypatch):
    kernel = train(AdamW(parameters(BF16)), range(2))
    backend("torch")
    monkeypatch.setattr(twin, "PIECE", 200)  # less than a row of one parameter, and several of another
    for ours, plain in zip(everything(kernel), everything(train(AdamW(parameters(BF16)), range(2))), strict=True):
        assert (ours != plain).sum() <= 1 + ours.numel() // 500  # where the last bit of fp32 tips a rounding


def test_bf16_keeps_small_updates_and_its_moments_decay(each_path):
    def run(kind, dtype):
        p = torch.ones(2**15, dtype=dtype, device=DEVICE)
        optimizer = kind([p], lr=1e-4, betas=(0.999, 0.999), weight_decay=0)
        optimizer.state[p] = {"step": torch.tensor(1e5), "exp_avg": 1.5 * p, "exp_avg_sq": 1.5 * p}
        p.grad = torch.zeros_like(p)
        for _ in range(20):
            optimizer.step()
        state = optimizer.state[p]
        return torch.stack([1 - p.float(), 1.5 - state["exp_avg"].float(), 1.5 - state["exp_avg_sq"].float()]).cpu()

    assert not run(torch.optim.AdamW, BF16).any()
    moved, exact = run(AdamW, BF16), run(torch.optim.AdamW, FP32)
    torch.testing.assert_close(moved.mean(1), exact.mean(1), rtol=0.03, atol=0)
    # Bits that repeated between steps would spread the weights further, and those shared by neighbours would tie them.
    assert moved[0].var() < 1.1 * exact[0].mean() * 2**-8
    related = torch.corrcoef(torch.cat([moved, moved.roll(1, 1)])) - torch.eye(6)
    assert related.abs().max() < 0.03


def test_each_parameter_has_its_own_bits_whatever_the_seed(each_path):
    def run(seed):
        torch.manual_seed(seed)
        pair, state = [torch.ones(999, dtype=BF16, device=DEVICE) for _ in range(2)], torch.get_rng_state()
        pair[0].grad = pair[1].grad = torch.ones_like(pair[0])
        optimizer = AdamW(pair)
        optimizer.step()
        assert not torch.equal(*pair) and torch.equal(state, torch.get_rng_state())
        return optimizer

    assert_same_bits(run(1), run(2))


def test_nan_and_infinity_stay_and_a_rate_of_zero_changes_nothing(each_path):
    (p,) = parameters(BF16, [(64,)])
    before, optimizer = p.detach().clone(), AdamW([p], lr=0.0)
    p.grad = torch.ones_like(p)
    p.grad[:16], p.grad[16:32] = torch.nan, torch.inf
    optimizer.step()
    second = optimizer.state[p]["exp_avg_sq"]
    assert p[:32].isnan().all() and second[:16].isnan().all() and second[16:32].isinf().all()
    assert torch.equal(p[32:], before[32:])


@each_layout
@pytest.mark.parametrize("which", ["parameter", "gradient"])
def test_any_strides(layout, which, launched):
    (p,) = parameters(shapes=[(3, 5, 8)])
    if which == "parameter":
        p.data = LAYOUTS[layout](p.data)
    ours = train(AdamW([p], max_grad_norm=1e4), range(2), lambda: setattr(p, "grad", LAYOUTS[layout](p.grad)))
    assert_close(ours, train(torch.optim.AdamW(parameters(shapes=[(3, 5, 8)])), range(2)))
    assert bool(launched) == (which == "gradient")


@pytest.mark.parametrize("which", ["parameter", "gradient"])
def test_misaligned_tensors_get_the_same_bits_and_spare_their_neighbours(which):
    (p,), rooms = parameters(BF16, [(40_001,)]), []

    def shifted(x):
        rooms.append(torch.cat([x.new_full((1,), 7), x, x.new_full((99,), 7)]))
        return rooms[-1][1:-99]

    if which == "parameter":
        p.data = shifted(p.data)
    move = (lambda: setattr(p, "grad", shifted(p.grad))) if which == "gradient" else lambda: None
    ours, aligned = train(AdamW([p], max_grad_norm=1), [0], move), AdamW(parameters(BF16, [p.shape]), max_grad_norm=1)
    assert torch.equal(ours.grad_norm, train(aligned, [0]).grad_norm)
    for found, expected in zip(everything(ours), everything(aligned), strict=True):
        assert (found != expected).sum() <= expected.numel() // 500  # a compiler may fuse each path's products its way
    assert all(room[0] == 7 and (room[-99:] == 7).all() for room in rooms)


def test_one_launch_for_each_dtype_with_any_groups_and_devices(launched):
    everyone = [p for dtype in (BF16, FP32, BF16, FP32) for p in parameters(dtype, [(5,), (9, 2)])]
    everyone.append(torch.nn.Parameter(drawn(3, 0)))  # on the CPU
    groups = [{"params": everyone[:3]}, {"params": everyone[3:], "lr": 0.1}]
    optimizer = train(AdamW(groups, max_grad_norm=1), [0])
    assert launched == ["adamw_squares"] * 2 + ["adamw_update"] * 2
    norm = torch.cat([p.grad.float().flatten().cpu() for p in everyone]).norm()
    torch.testing.assert_close(optimizer.grad_norm.cpu(), norm)
    for p in everyone:
        torch.testing.assert_close(optimizer.state[p]["exp_avg"], p.grad * 0.1 / norm.item(), rtol=0.02, atol=0)


def test_gradients_in_a_wider_dtype(each_path):
    (p,) = parameters(BF16, [(40_000,)])
    p.grad_dtype = FP32
    p.grad = drawn(p.shape, 1).to(DEVICE)
    optimizer = AdamW([p], max_grad_norm=1e4)
    optimizer.step()
    torch.testing.assert_close(optimizer.state[p]["exp_avg"].float(), 0.1 * p.grad, rtol=2**-7, atol=0)
    torch.testing.assert_close(optimizer.grad_norm, p.grad.norm(), rtol=1e-5, atol=0)


@pytest.mark.gpu
def test_past_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB")
    p = torch.zeros(2**31 + 10_001, dtype=BF16, device=DEVICE)
    p.grad = torch.ones_like(p)
    p.grad[2**31 :] = -1000
    optimizer = AdamW([p], lr=1.0, max_grad_norm=1e9)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx((2**31 + 10_001 * 1e6) ** 0.5, rel=1e-4)
    for part, expected in ((p[: 2**30], -1), (p[2**30 : 2**31], -1), (p[2**31 :], 1)):
        assert [x.item() for x in part.aminmax()] == pytest.approx([expected] * 2, abs=0.01)


@pytest.mark.gpu
def test_a_step_does_not_wait_for_the_gpu():
    optimizer = train(AdamW(parameters(BF16), max_grad_norm=1), [0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
        members(optimizer)[0].grad = None  # so that it plans again
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.skipif(ON_GPU, reason="needs no GPU, and the machines without one run it")
@each_target
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_it_compiles_once_and_moves_16_bytes_at_a_time(dtype, target):
    with compiling(target) as kernels:
        for shapes in ([(1,)], [(16,), (9999,)]):
            train(AdamW(parameters(dtype, shapes), max_grad_norm=1), range(2))
    squares, update = kernels
    if target == "sm_90":
        wide = update.asm["ptx"].count("st.global.v4.b32")
        assert wide and targets.usage(update).wide_loads * 3 == wide * 4 and targets.usage(squares).wide_loads
        assert not targets.usage(update).spilled_bytes and not targets.usage(squares).spilled_bytes
        assert not update.metadata.shared
