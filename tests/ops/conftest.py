import pytest


@pytest.fixture(autouse=True)
def _every_output_is_written(nan_in_fresh_memory):
    return
