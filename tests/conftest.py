"""One suite for both kinds of machine: the kernels run on a GPU if there is one, and in the interpreter if not."""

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


def pytest_collection_modifyitems(items):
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

    def noted(kernel, programs, *args, **options):
        names.extend([kernel.__name__] if programs else [])  # none, where it is only compiled
        run(kernel, programs, *args, **options)

    monkeypatch.setattr(launcher, "_run", noted)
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
