import re
import subprocess
import sys

import pytest

from benchmarks import figures

PAGES = [figures.ROOT / "README.md", *sorted(figures.ROOT.glob("docs/*.md"))]


def test_the_samples_run(backend):
    """In a process of their own, as they add to the registry and the table of families."""
    backend("interpret")
    pages = [re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in reversed(PAGES)]
    # The README's comes last: its one-liner is for the whole process.
    scripts = ["\n".join(samples) for samples in pages if samples]
    program = f"for script in {scripts!r}: exec(script, {{}})"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=figures.ROOT)
    assert len(scripts) >= 3 and run.returncode == 0, run.stderr


def test_every_link_leads_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())]
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name}: {link}"
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], link
    assert {page.name for page in PAGES[1:]} <= {link.removeprefix("docs/") for page, link in links if page == PAGES[0]}


@pytest.mark.parametrize("page", figures.PAGES)
def test_the_tables_are_those_of_the_stored_results(page):
    text = (figures.ROOT / page).read_text()
    assert "<!-- end -->" in text
    assert figures.rewritten(text, figures.tables(figures.load(figures.ROOT / "benchmarks/results"))) == text
