import pytest

from liger_patch.ops import _head_chunks as chunking


@pytest.fixture(autouse=True)
def _every_output_is_written(nan_in_fresh_memory):
    return


@pytest.fixture(params=["kernel", "plain torch"])
def either(request, backend, launched, monkeypatch):
    """A loss on its kernel, then on plain torch, in chunks of eight rows."""
    monkeypatch.setattr(chunking, "CHUNK_ROWS", 8)
    if request.param != "kernel":
        backend("torch")
    yield
    assert bool(launched) == (request.param == "kernel")
