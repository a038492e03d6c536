import pytest
import torch

from liger_patch.engine import capture
from liger_patch.engine.call import LayerCall
from liger_patch.hf.modules import tower_graphs
from tests.support import ON_GPU


@pytest.fixture
def fused(monkeypatch):
    """The tokens of each fused layer that has run. Graphs are off, since their replays would not show."""
    tokens, forward = [], LayerCall.forward
    monkeypatch.setattr(LayerCall, "forward", lambda *args: (tokens.append(len(args[1])), forward(*args))[1])
    monkeypatch.setattr(capture, "available", lambda device: False)
    return tokens


@pytest.fixture
def replays(monkeypatch):
    return count_replays(monkeypatch)


def count_replays(monkeypatch):
    """ "step" for each replayed token, and "forward" or "backward" for each pass whose first graph was replayed.

    A vision tower adds "block" for each of its blocks.
    """
    names, record = [], capture.capture if ON_GPU else lambda function, pool: torch.no_grad()(function)
    previous = [None]

    def counted(function, pool):
        name, replay = getattr(function, "__name__", "step"), record(function, pool)
        if isinstance(getattr(getattr(function, "func", None), "__self__", None), tower_graphs._Graphs):
            return lambda: (names.append("block"), replay())
        # The graphs of a pass are captured in the order in which they run.
        first = name != previous[0] if name == "backward" else name == "step" or function.__self__.index == 0
        previous[0] = name
        return lambda: (first and names.append(name), replay())

    monkeypatch.setattr(capture, "capture", counted)
    if not ON_GPU:
        monkeypatch.setattr(capture, "available", lambda device: True)
        monkeypatch.setattr(capture, "new_pool", lambda: None)
        monkeypatch.setattr(capture, "bucket", lambda tokens, **_: -(-tokens // 16) * 16)
    return names
