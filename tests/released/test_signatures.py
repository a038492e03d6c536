"""Every call that a release took still binds, to the same parameters and defaults.

`signatures.json` is of 0.3.2, and each other file has what its release had added. None ever changes.
"""

import dataclasses
import inspect
import json
import pkgutil
from pathlib import Path

import pytest

from liger_patch import cli, patch, report
from tests.hf.models import tiny, with_lora

RELEASED = json.loads(Path(__file__).with_name("signatures.json").read_text())
ADDED = [json.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("signatures-*.json"))]
FUNCTIONS = [pair for functions in (RELEASED["functions"], *ADDED) for pair in functions.items()]
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def parameters(name):
    function = pkgutil.resolve_name(name)
    found = inspect.signature(getattr(function, "fn", function)).parameters.values()  # Triton wraps its functions
    return [f"{x.kind.name} {x.name}" + ("" if x.default is x.empty else f"={x.default!r}") for x in found]


@pytest.mark.parametrize(("name", "released"), FUNCTIONS, ids=[name for name, _ in FUNCTIONS])
def test_a_function_keeps_its_parameters(name, released):
    now = parameters(name)
    before, after = ([each for each in signature if each.startswith(POSITIONAL)] for signature in (released, now))
    assert set(released) <= set(now) and after[: len(before)] == before
    assert all("=" in each or each.startswith("VAR_") for each in set(now) - set(released))


def test_the_options_are_taken_and_the_report_keeps_its_parts_and_fields():
    found = report(patch(with_lora(tiny()), **RELEASED["options"]))
    assert {entry.part for entry in found.entries} >= set(RELEASED["parts"])
    assert [field.name for field in dataclasses.fields(found["layer"])][:6] == RELEASED["entry"]


@pytest.mark.parametrize("line", [*RELEASED["commands"], "check MODEL --lora --lora-rank 8 --4bit --base BASE --json"])
def test_the_command_takes_its_flags(line):
    assert cli._parser().parse_args(line.split()).json
