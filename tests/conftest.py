"""One suite for both kinds of machine: the kernels run on a GPU if there is one, and in the interpreter if not."""

import collections
import zlib

import hypothesis
import pytest
import torch

import liger_patch
from liger_patch import log
from liger_patch.kernels import launcher
from tests.support import ON_GPU

torch.set_num_threads(1)  # the suite runs a process for each core
torch.backends.cudnn.allow_tf32 = False  # or a convolution would blow rounding up to 1e-3

# Generated tests draw the same few cases every time, unless --hypothesis-profile=long asks for many fresh ones.
_UNHURRIED = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}
hypothesis.settings.register_profile("quick", max_examples=12, derandomize=True, **_UNHURRIED)
hypothesis.settings.register_profile("long", max_examples=300, derandomize=False, print_blob=True, **_UNHURRIED)
hypothesis.settings.load_profile("quick")

# Whole models and attention in the interpreter, and the compiler.
SLOW_CASES = (
    "tests/hf/",
    "tests/ops/test_attention.py",
    "tests/ops/test_decode",
    "tests/ops/test_limits.py::test_64_bit_indices_compile",
    "tests/ops/test_softmax.py::test_a_row_that_does_not",
    "tests/test_other_gpus.py",
    "tests/test_torch_compile.py",
)
SLOW_WITHOUT_KERNELS = ("test_compiled", "test_a_seed_gives_the_same_dropout")
PARTS = {"--third": 3, "--sixth": 6}


def pytest_addoption(parser):
    for name, parts in PARTS.items():
        parser.addoption(
            name, type=int, choices=range(parts), help="run this part of each slow test's cases; 0 has every test"
        )


def is_slow(item):
    on_kernels = item.nodeid.startswith(SLOW_CASES) and "wiring" not in item.fixturenames
    return on_kernels or item.name.startswith(SLOW_WITHOUT_KERNELS)


def outside_of(part, parts, items):
    """The slow cases that belong to the other parts."""
    tests = collections.defaultdict(list)
    # In the order of a hash, since every third case of a grid could be one column of it.
    for item in sorted(filter(is_slow, items), key=lambda item: zlib.crc32(item.nodeid.encode())):
        tests[item.nodeid.partition("[")[0]].append(item)
    return {item for cases in tests.values() for item in set(cases) - set(cases[part::parts])}


def pytest_collection_modifyitems(config, items):
    for name, parts in PARTS.items():
        if (part := config.getoption(name)) is not None:
            dropped = outside_of(part, parts, items)
            config.hook.pytest_deselected(items=list(dropped))
            items[:] = [item for item in items if item not in dropped]
    for item in items:
        if "gpu" in item.keywords and not ON_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def kernels_or_nothing(monkeypatch):
    monkeypatch.setenv("LIGER_PATCH_BACKEND", "triton" if ON_GPU else "interpret")
    monkeypatch.setattr(log, "_said", set())
    torch.manual_seed(0)


@pytest.fixture
def backend(monkeypatch):
    return lambda name: monkeypatch.setenv("LIGER_PATCH_BACKEND", name)


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that have run."""
    names, run = [], launcher._run
    monkeypatch.setattr(launcher, "_run", lambda kernel, *a, **k: (names.append(kernel.__name__), run(kernel, *a, **k)))
    return names


@pytest.fixture
def nan_in_fresh_memory(monkeypatch):
    """Shows up any element of an output that a kernel fails to write."""

    def poisoned(allocate):
        def wrapper(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

        return wrapper

    for owner, name in ((torch, "empty_like"), (torch.Tensor, "new_empty"), (torch.Tensor, "new_empty_strided")):
        monkeypatch.setattr(owner, name, poisoned(getattr(owner, name)))


@pytest.fixture
def process_wide():
    yield
    liger_patch.unpatch()
