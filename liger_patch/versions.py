"""The oldest releases that work. pip holds to them, but an editable install or a later downgrade does not."""

import importlib
import re

OLDEST = {"torch": (2, 11), "transformers": (5, 17), "triton": (3, 6)}


def release(package: str) -> tuple[int, ...]:
    """Its major and minor version."""
    return tuple(map(int, re.findall(r"\d+", _version(package))[:2]))


def shortfall(package: str) -> str | None:
    """What is wrong with the release of `package`, if anything."""
    if release(package) >= OLDEST[package]:
        return None
    return f"is {_version(package)}, and liger_patch needs {_oldest(package)} or later"


def require(*packages: str) -> None:
    for package in packages:
        if problem := shortfall(package):
            raise ImportError(f'{package} {problem}; run: pip install --upgrade "{package}>={_oldest(package)}"')


def _version(package: str) -> str:
    """The module is asked, as forks rename the package."""
    return str(getattr(importlib.import_module(package), "__version__", "of an unknown version"))


def _oldest(package: str) -> str:
    return ".".join(map(str, OLDEST[package]))
