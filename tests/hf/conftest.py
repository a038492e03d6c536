import pytest
import torch

from liger_patch.ops import _capture
from liger_patch.ops import _layer_passes as passes
from tests.support import ON_GPU


@pytest.fixture
def fused(monkeypatch):
    """The tokens of each fused layer that has run. Graphs are off, since their replays would not show."""
    tokens, forward = [], passes.forward
    monkeypatch.setattr(passes, "forward", lambda x, *rest: (tokens.append(len(x)), forward(x, *rest))[1])
    monkeypatch.setattr(_capture, "available", lambda device: False)
    return tokens


@pytest.fixture
def replays(monkeypatch):
    """The name of each graph that has been replayed."""
    names, capture = [], _capture.capture if ON_GPU else lambda function, pool: torch.no_grad()(function)

    def counted(function, pool):
        name, replay = getattr(function, "__name__", "step"), capture(function, pool)
        return lambda: (names.append(name), replay())

    monkeypatch.setattr(_capture, "capture", counted)
    if not ON_GPU:
        monkeypatch.setattr(_capture, "available", lambda device: True)
        monkeypatch.setattr(_capture, "new_pool", lambda: None)
        monkeypatch.setattr(_capture, "bucket", lambda tokens, least_step=0: -(-tokens // 16) * 16)
    return names
