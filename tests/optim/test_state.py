"""Saving and resuming, tensors that change between steps, and steps that fail."""

import copy
import io
import signal

import pytest
import torch

from liger_patch import patch
from liger_patch.kernels import adamw, launcher
from liger_patch.optim import AdamW, _adamw
from liger_patch.reference import adamw as twin
from tests.hf.models import padded
from tests.optim.common import assert_close, assert_same_bits, everything, give_gradients, members, parameters, train
from tests.stacks.common import small
from tests.support import BF16, DEVICE, FP32

SMALL = [(7, 33), (40,)]


def resumed(optimizer, kind, **settings):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    new = kind([p.detach().clone() for p in members(optimizer)], **settings)
    new.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return new


@pytest.mark.parametrize("resume", [lambda x: resumed(x, AdamW, max_grad_norm=1), copy.deepcopy], ids=["file", "copy"])
def test_it_resumes_bit_for_bit(resume):
    whole = train(AdamW(parameters(BF16, SMALL), lr=0.01, max_grad_norm=1), range(2))
    assert_same_bits(train(resume(whole), range(2, 4)), train(whole, range(2, 4)))


@pytest.mark.parametrize("flags", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_state_goes_to_torch_and_back(flags):
    def stock():
        return torch.optim.AdamW(parameters(FP32, SMALL), lr=0.01, **flags)

    ours = train(resumed(train(stock(), range(2)), AdamW), range(2, 4))
    assert ours.state_dict()["param_groups"] == stock().state_dict()["param_groups"]
    assert_close(train(resumed(ours, torch.optim.AdamW), range(4, 6)), train(stock(), range(6)))


CHANGES = {
    "new memory": lambda p, state: setattr(p, "data", p.data.clone()),
    "new strides": lambda p, state: setattr(p, "data", p.data.t()),
    "a new moment": lambda p, state: state.update(exp_avg=state["exp_avg"] * 2),
    "an offloaded moment": lambda p, state: setattr(state["exp_avg_sq"], "data", state["exp_avg_sq"].clone()),
    "a new step": lambda p, state: state.update(step=torch.tensor(50.0)),
    "a step set in place": lambda p, state: state["step"].fill_(50),
    "no state": lambda p, state: state.clear(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_follows_a_change_between_steps(change):
    def run(kind):
        optimizer = train(kind(parameters(FP32, [(6, 6), (3,)]), lr=0.1), range(2))
        p = members(optimizer)[0]
        CHANGES[change](p, optimizer.state[p])
        return train(optimizer, range(2, 4))

    assert_close(run(AdamW), run(torch.optim.AdamW))


def test_new_gradients_and_rates_need_no_new_plan(monkeypatch):
    optimizer = train(AdamW(parameters(BF16, SMALL)), [0])
    kept = [p.grad for p in members(optimizer)]
    monkeypatch.setattr(_adamw, "Plan", None)
    optimizer.param_groups[0]["lr"] = 0.5
    train(optimizer, [1])
    assert all(p.grad.data_ptr() != old.data_ptr() for p, old in zip(members(optimizer), kept, strict=True))


def test_autograd_notices_a_step():
    optimizer = AdamW(parameters(BF16, SMALL))
    stepped, idle = members(optimizer)
    losses = [(p * p).sum() for p in (stepped, idle)]
    stepped.grad = torch.ones_like(stepped)
    optimizer.step()
    losses[1].backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        losses[0].backward()


def test_logits_that_are_read_after_a_step_raise():
    model = patch(small()).train()
    output = model(**padded([5, 3]))
    output.loss.backward()
    AdamW(model.parameters()).step()
    with pytest.raises(RuntimeError, match="before the optimizer's step"):
        output.logits.sum()


@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler_unscales_and_skips(fused):
    def run(optimizer, clip):
        scaler = torch.amp.GradScaler(DEVICE, init_scale=1024)
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(sum((p**3).sum() for p in members(optimizer)) * (torch.inf if step == 1 else 1)).backward()
            if clip:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(members(optimizer), 50)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
        return optimizer

    ours = run(AdamW(parameters(FP32, SMALL), fused=fused, max_grad_norm=50), clip=False)
    assert_close(ours, run(torch.optim.AdamW(parameters(FP32, SMALL)), clip=True))


@pytest.mark.parametrize(
    "settings",
    [{"amsgrad": True}, {"capturable": True}, {"differentiable": True}, {"max_grad_norm": 0}, {"eps": -1}],
    ids=str,
)
def test_settings_that_raise(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        AdamW(parameters(FP32, SMALL), **settings)


def test_groups_and_files_that_raise():
    optimizer = AdamW(parameters(FP32, SMALL))
    with pytest.raises(ValueError, match="all groups together"):
        optimizer.add_param_group({"params": parameters(FP32, SMALL), "max_grad_norm": 1})
    with pytest.raises(ValueError, match="amsgrad"):
        optimizer.load_state_dict(torch.optim.AdamW(parameters(FP32, SMALL), amsgrad=True).state_dict())
    assert len(train(optimizer, [0]).param_groups) == 1


def fail(*_, **__):
    raise ValueError("planted")


def break_the_compiler(p, optimizer, patches):
    patches.setattr(adamw, "compile_ahead", lambda *args, **_: args[-1].dtype == p.dtype and fail())


def leave_no_room(p, optimizer, patches):
    p.data = p.data.t()
    patches.setattr(twin, "make_room", fail)


FAULTS = [
    ("sparse", lambda p, *_: setattr(p, "grad", p.grad.to_sparse())),
    ("complex64", lambda p, *_: setattr(p, "data", p.data.to(torch.cfloat))),
    ("belongs to a parameter", lambda p, *_: setattr(p, "data", p.data[1:])),
    ("expanded", lambda p, *_: setattr(p, "data", p.data[:1].expand(6, 6))),
    ("freed", lambda p, *_: p.grad.untyped_storage().resize_(0)),
    ("twice", lambda p, optimizer, _: optimizer.param_groups[0]["params"].append(p)),
    ("planted", break_the_compiler),
    ("planted", leave_no_room),
]


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(("message", "spoil"), FAULTS)
def test_a_step_that_raises_changes_nothing(message, spoil, steps, monkeypatch):
    optimizer = train(AdamW([*parameters(BF16, SMALL), *parameters(FP32, [(6, 6)])]), range(steps))
    give_gradients(optimizer, 1)
    spoil(members(optimizer)[-1], optimizer, monkeypatch)
    before, versions = everything(optimizer), [p._version for p in members(optimizer)]
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    torch.testing.assert_close(everything(optimizer), before, rtol=0, atol=0)
    assert versions == [p._version for p in members(optimizer)] and bool(optimizer.state) == bool(steps)


def test_ctrl_c_waits_for_the_end_of_the_step(monkeypatch):
    whole, interrupted = (AdamW([*parameters(BF16, SMALL), *parameters(FP32, SMALL)]) for _ in range(2))
    train(whole, [0])
    monkeypatch.setattr(adamw, "launch", lambda *a, **k: (launcher.launch(*a, **k), signal.raise_signal(signal.SIGINT)))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    try:
        with pytest.raises(KeyboardInterrupt):
            train(interrupted, [0])
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert_same_bits(interrupted, whole)
