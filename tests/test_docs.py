import re
import subprocess
import sys

import pytest

from benchmarks import figures


@pytest.mark.parametrize("page", ["ops.md", "patching.md", "models.md"])
def test_the_samples_run(page, backend):
    backend("interpret")
    samples = re.findall(r"```python\n(.*?)```", (figures.ROOT / "docs" / page).read_text(), re.S)
    run = subprocess.run([sys.executable, "-c", "\n".join(samples)], capture_output=True, text=True, cwd=figures.ROOT)
    assert samples and run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", figures.PAGES)
def test_the_tables_are_those_of_the_stored_results(page):
    text = (figures.ROOT / page).read_text()
    assert "<!-- end -->" in text
    assert figures.rewritten(text, figures.tables(figures.load(figures.ROOT / "benchmarks/results"))) == text
