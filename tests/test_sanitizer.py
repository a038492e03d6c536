"""NVIDIA's compute-sanitizer over every kernel."""

import gc
import os
import re
import shutil
import subprocess
import sys

import pytest
import triton

from liger_patch.kernels import launcher
from liger_patch.testing import targets
from tests import every_kernel
from tests.support import ON_GPU

needs_it = pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer on the PATH")


def our_kernels():
    """The Triton functions that no other one calls."""
    functions = [each for each in gc.get_objects() if type(each) is triton.JITFunction]
    ours = {each.__name__: each.src for each in functions if each.fn.__module__.startswith("liger_patch.")}
    return ours.keys() - {name for source in ours.values() for name in re.findall(r"(?<!def )\b(\w+)\(", source)}


@pytest.fixture
def sanitize(pytestconfig):
    def run(tool, group):
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--print-limit", "20"]
        command += ["--report-api-errors", "no"]  # torch probes the driver with calls that may fail
        # No filter on kernel names: racecheck crashes in cuBLAS's kernels when it is told to pass over them.
        # With torch's cache, a stray access would land inside one of its large blocks, and pass for a good one.
        environment = os.environ | ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if tool == "memcheck" else {})
        command += [sys.executable, "-m", every_kernel.__name__, group.__name__]
        done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=pytestconfig.rootpath)
        return done.returncode, done.stdout + done.stderr

    return run


@pytest.mark.gpu
@needs_it
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("group", every_kernel.GROUPS)
def test_it_finds_nothing(group, tool, sanitize):
    status, output = sanitize(tool, group)
    assert status == 0 and "0 errors" in output, output


@pytest.mark.gpu
@needs_it
def test_it_finds_a_planted_fault(sanitize):
    status, output = sanitize("memcheck", every_kernel.planted_fault)
    assert status != 0 and "Invalid __global__ write" in output, output


@pytest.mark.skipif(ON_GPU, reason="needs no GPU, and the machines without one run it")
def test_its_calls_reach_every_kernel(monkeypatch):
    launched = set()
    monkeypatch.setattr(launcher, "_run", lambda kernel, *_, **__: launched.add(kernel.__name__))
    with targets.pretending("sm_90"):
        for group in every_kernel.GROUPS:
            group()
    assert launched == our_kernels() and len(launched) > 30
