"""The oldest releases that work. pip holds to them, but an editable install or a later downgrade does not."""

import importlib
import re

OLDEST = {"torch": (2, 11), "transformers": (5, 17), "triton": (3, 6)}


def shortfall(package: str) -> str | None:
    """What is wrong with the release of `package`, if anything. The module is asked, as forks rename the package."""
    found = str(getattr(importlib.import_module(package), "__version__", "of an unknown version"))
    if tuple(map(int, re.findall(r"\d+", found)[:2])) >= OLDEST[package]:
        return None
    return f"is {found}, and liger_patch needs {_oldest(package)} or later"


def require(*packages: str) -> None:
    for package in packages:
        if problem := shortfall(package):
            raise ImportError(f'{package} {problem}; run: pip install --upgrade "{package}>={_oldest(package)}"')


def _oldest(package: str) -> str:
    return ".".join(map(str, OLDEST[package]))
