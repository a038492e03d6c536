import functools

import pytest
import torch

from liger_patch import registry
from liger_patch.ops import _capture
from liger_patch.ops._dispatch import KERNEL_DTYPES
from tests.faults import stand_ins
from tests.hf.conftest import replays  # noqa: F401
from tests.hf.test_families import wiring  # noqa: F401
from tests.support import ON_GPU


@pytest.fixture(autouse=True)
def as_on_a_gpu(wiring, replays, monkeypatch):  # noqa: F811
    """The fused layer and its graphs run wherever they would on a GPU."""
    if ON_GPU:
        return

    def all_on_triton(ops, device, dtype):
        return "attention" in ops and dtype in KERNEL_DTYPES and not registry.wants_references()

    def capture(function, pool, counted=_capture.capture):
        # A step of generate() runs the model's own Python, which a real graph sees only once.
        is_step = isinstance(function, functools.partial)
        return counted(functools.partial(stand_ins.Tape(function).replay) if is_step else function, pool)

    monkeypatch.setattr(registry, "all_on_triton", all_on_triton)
    monkeypatch.setattr(_capture, "capture", capture)
    monkeypatch.setattr(_capture, "available", lambda _: not torch._C._autograd._top_saved_tensors_default_hooks(False))
    for module, functions in stand_ins.KERNELS.items():
        for name, function in functions.items():
            monkeypatch.setattr(module, name, stand_ins.on_memory_alone(function))
