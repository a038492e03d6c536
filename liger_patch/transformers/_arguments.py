"""Refusing the arguments of Liger-Kernel's modules that ours cannot honour."""

from collections.abc import Sequence


def one_of(module: object, name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{type(module).__name__}: {name} is {value!r}; expected {' or '.join(map(repr, choices))}")


def unset(module: object, why: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{type(module).__name__}: {name} is {value!r}; leave it out, as {why}")
