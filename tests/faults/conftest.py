import functools

import pytest
import torch

from liger_patch.engine import capture
from tests.faults import stand_ins
from tests.hf.conftest import replays  # noqa: F401
from tests.hf.test_families import wiring  # noqa: F401
from tests.support import ON_GPU


@pytest.fixture(autouse=True)
def as_on_a_gpu(wiring, replays, monkeypatch):  # noqa: F811
    """The fused layer and its graphs run wherever they would on a GPU."""
    if ON_GPU:
        return

    def taped(function, pool, counted=capture.capture):
        # A step of generate() runs the model's own Python, which a real graph sees only once.
        is_step = isinstance(function, functools.partial)
        return counted(functools.partial(stand_ins.Tape(function).replay) if is_step else function, pool)

    stand_ins.install(monkeypatch)
    monkeypatch.setattr(capture, "capture", taped)
    monkeypatch.setattr(capture, "available", lambda _: not torch._C._autograd._top_saved_tensors_default_hooks(False))
