import copy

import pytest
import torch

from liger_patch import ops, reference, registry, toolchain
from liger_patch.testing import targets
from liger_patch.testing.accuracy import assert_accurate, assert_matches
from tests import calls
from tests.support import BF16, FP32, randn


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_table", {op: copy.copy(entries) for op, entries in registry._table.items()})
    monkeypatch.setattr(registry, "_pinned", {})
    monkeypatch.setattr(registry, "_choices", {})
    monkeypatch.setattr(toolchain, "lack", lambda: None)


def test_every_op_has_a_call():
    assert {each.op for each in ops.implementations()} == set(calls.ARGUMENTS)


@pytest.mark.parametrize("each", ops.implementations(), ids=lambda each: f"{each.op}-{each.name}")
def test_every_entry_against_its_reference(each, launched):
    ops.register(ops.Implementation(each.op, "oracle", getattr(reference, each.op), priority=-1, handles=None))
    ops.pin(each.op, each.name)

    def pinned(name):
        def call(*arguments):
            ops.pin(each.op, name)
            return getattr(ops, each.op)(*arguments, **{"splits": 2} if "decode" in each.op else {})

        return call

    arguments = calls.ARGUMENTS[each.op](70, BF16)
    if each.op == "mla_rope_fp8":  # it rounds to fp8 whatever comes in, so fp64 is no judge
        for ours, plain in zip(pinned(each.name)(*arguments), pinned("oracle")(*arguments), strict=True):
            assert_accurate(ours, plain, plain)
    else:
        assert_matches(pinned(each.name), pinned("oracle"), *arguments)
    assert bool(launched) == (each.name == "triton")


def test_a_registered_implementation_serves_what_it_declares(backend):
    backend("auto")
    seen = []

    def mine(*arguments):
        seen.append(arguments[0].dtype)
        return reference.cross_entropy(*arguments)

    calls.run("cross_entropy", 4, BF16)  # a cached choice must not outlive the registration
    ops.register(ops.Implementation("cross_entropy", "mine", mine, priority=50, dtypes=[BF16], handles=["z_loss"]))
    for dtype, options in ((BF16, {"z_loss": 0.1}), (BF16, {}), (FP32, {}), (BF16, {"softcap": 3.0})):
        calls.run("cross_entropy", 4, dtype, **options)
    assert seen == [BF16, BF16] and ops.implementations("cross_entropy")[0].name == "mine"
    assert ops.explain("cross_entropy", "cpu", BF16, ["softcap"]).passed_over["mine"] == "does not handle: softcap"


@pytest.mark.parametrize(
    ("target", "dtype", "traits", "expected"),
    [
        ("sm_90", BF16, [], "hopper"),
        ("sm_90", BF16, ["window"], "triton (hopper does not handle: window)"),
        ("sm_90", FP32, [], "triton (hopper does not take torch.float32)"),
        ("sm_80", BF16, [], "triton (hopper does not run on nvidia sm_80)"),
        ("gfx942", BF16, ["huge_head"], "torch_sdpa (hopper does not run on amd; triton does not handle: huge_head)"),
    ],
)
def test_the_choice_and_its_reasons(target, dtype, traits, expected, backend):
    backend("auto")
    ops.register(ops.Implementation("attention", "hopper", print, priority=30, hardware={"nvidia": 90}, dtypes=[BF16]))
    with targets.pretending(target):
        assert str(ops.explain("attention", "cpu", dtype, traits)) == expected


def test_a_choice_is_made_once(monkeypatch):
    calls.run("swiglu", 2, FP32)
    monkeypatch.setattr(registry, "explain", None)
    assert calls.run("swiglu", 3, FP32)[0].shape == (3, 512)


def test_without_a_gpu_it_says_so_once(backend, caplog, launched):
    backend("auto")
    for op in (ops.softmax, ops.softplus, ops.softmax):
        op(torch.ones(3))
    assert caplog.messages == ["liger_patch: running on plain torch: Triton does not run on cpu"] and not launched


def test_the_triton_backend_and_a_pin_raise_rather_than_fall_back(backend):
    backend("triton")
    with pytest.raises(RuntimeError, match="triton does not run on cpu"):
        ops.softmax(torch.ones(3))
    backend("interpret")
    ops.pin("softmax", "triton")
    with pytest.raises(RuntimeError, match=r"does not take torch\.float64; torch is ruled out by the pin"):
        ops.softmax(torch.ones(3).double())
    ops.pin("softmax", None)
    assert ops.softmax(torch.ones(2).double()).tolist() == [0.5, 0.5]


MISTAKES = {
    "no op named 'sofmax'": lambda: ops.register(ops.Implementation("sofmax", "mine", print, priority=1)),
    "already has an implementation named 'triton'": lambda: ops.register(ops.implementations("softmax")[0]),
    "no implementation named 'cuda'; it has torch, triton": lambda: ops.pin("softmax", "cuda"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


def test_a_misspelt_backend(backend):
    backend("trition")
    with pytest.raises(ValueError, match="'trition'; expected one of auto, triton, interpret, torch"):
        ops.softmax(randn(3))
