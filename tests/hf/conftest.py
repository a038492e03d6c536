import pytest

from liger_patch.ops import _layer_graphs as graphs
from liger_patch.ops import _layer_passes as passes


@pytest.fixture
def fused(monkeypatch):
    """The tokens of each fused layer that has run. Graphs are off, since their replays would not show."""
    tokens, forward = [], passes.forward
    monkeypatch.setattr(passes, "forward", lambda x, *rest: (tokens.append(len(x)), forward(x, *rest))[1])
    monkeypatch.setattr(graphs, "available", lambda device: False)
    return tokens
