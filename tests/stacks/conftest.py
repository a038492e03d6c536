import pytest
from accelerate.state import AcceleratorState, GradientState

from tests.hf.conftest import fused, replays  # noqa: F401


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    """accelerate keeps its precision for the whole process, and Trainer may leave it in the environment."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    AcceleratorState._reset_state(True)
    yield
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
