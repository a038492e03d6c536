"""Long causal rows go to cuDNN on Hopper. Here a short row counts as long."""

from unittest import mock

import pytest
import torch

from liger_patch import hardware
from liger_patch.kernels import attention
from liger_patch.kernels.attention import cudnn
from tests.engine.layers import KINDS, assert_matches_its_reference, layer
from tests.support import BF16, DEVICE, FP16, FP32

pytestmark = pytest.mark.gpu
OURS = {"attention_forward", "attention_dq"}


@pytest.fixture(autouse=True)
def short_rows(monkeypatch):
    if hardware.of(torch.device(DEVICE, 0)).arch != 90:
        pytest.skip("only Hopper takes cuDNN")
    monkeypatch.setattr(cudnn, "LEAST_ROUND_LENGTHS", {64: 67, 128: 67})


@pytest.mark.parametrize(
    ("kind", "dtype", "length"), [("llama", BF16, 256), ("qwen3", BF16, 203), ("qwen3", FP16, 256)]
)
def test_accuracy(kind, dtype, length, launched):
    assert_matches_its_reference(*layer(dtype, **KINDS[kind], length=length))
    assert "head_rope_backward" in launched and not OURS & set(launched)


@pytest.mark.parametrize(("dtype", "settings"), [(FP32, {}), (BF16, {"softcap": 3.0}), (BF16, {"length": 199})])
def test_what_stays_on_our_kernels(dtype, settings, launched):
    assert_matches_its_reference(*layer(dtype, 64, **{"length": 256} | settings))
    assert set(launched) >= OURS


def test_deterministic_mode_keeps_our_kernels(launched, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert_matches_its_reference(*layer(BF16, 64, length=256))
    assert set(launched) >= OURS


def test_without_room_our_backward_pass_follows_its_forward_pass(launched, monkeypatch):
    monkeypatch.setattr(cudnn, "backward", mock.Mock(side_effect=torch.OutOfMemoryError))
    assert_matches_its_reference(*layer(BF16, 64, length=203))
    assert OURS & set(launched) == {"attention_dq"}


def test_the_largest_row_agrees_with_our_kernels():
    qkv, dout = (torch.randn(1, 131072, heads, 128, dtype=BF16, device=DEVICE).transpose(1, 2) for heads in (48, 32))
    (q, k, v), masking = qkv.split([32, 8, 8], 1), (None, None, 0.2, True, None, None)
    assert cudnn.suits(q, k, v) and q.numel() == cudnn.MOST_ELEMENTS
    ours, theirs = attention.forward(q, k, v, None, *masking), cudnn.forward(q, k, v, 0.2)
    ours += attention.backward(dout, *ours, q, k, v, *masking)[:3]
    theirs += cudnn.backward(dout, *theirs, q, k, v, scale=0.2)
    for one, other in zip(ours, theirs, strict=True):  # head by head, so that no part can hide among the rest
        assert ((one - other).float().flatten(2).norm(dim=2) / one.float().flatten(2).norm(dim=2)).max() < 0.01
