"""Argument checks. Each names the op, the argument, what came and what is needed."""

import math
import numbers
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int32, torch.int64)
INT64_RANGE = (-(2**63), 2**63 - 1)


def tensor(
    op: str, name: str, value: object, shape: Sequence[int | str] | None = None, dtypes: Sequence[torch.dtype] = FLOATS
) -> None:
    """A string in `shape` stands for any size."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} is a {type(value).__name__}; expected a tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{op}: {name} is {value.dtype}; expected {' or '.join(map(str, dtypes))}")
    if shape is not None and not _fits(value.shape, shape):
        raise ValueError(f"{op}: {name} has shape {list(value.shape)}; expected [{', '.join(map(str, shape))}]")


def _fits(actual: Sequence[int], wanted: Sequence[int | str]) -> bool:
    for got, want in zip(actual, wanted, strict=False):
        if type(want) is not str and got != want:
            return False
    return len(actual) == len(wanted)


def rows(op: str, name: str, value: Tensor) -> None:
    tensor(op, name, value)
    if value.dim() == 0:
        raise ValueError(f"{op}: {name} is a scalar; expected at least one dimension")


def number(op: str, name: str, value: float, least: float = -math.inf, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{op}: {name} is a {type(value).__name__}; expected a number")
    if not (least <= value <= most and -math.inf < value < math.inf):
        bounds = (f" from {least}" if least > -math.inf else "") + (f" to {most}" if most < math.inf else "")
        raise ValueError(f"{op}: {name} is {value}; expected a finite number{bounds}")
    return float(value)


def positive(op: str, name: str, value: float) -> float:
    if (checked := number(op, name, value)) <= 0:
        raise ValueError(f"{op}: {name} is {value}; expected a finite number above 0")
    return checked


def optional_positive(op: str, name: str, value: float | None) -> float | None:
    return None if value is None else positive(op, name, value)


def integer(op: str, name: str, value: int, least: float = -math.inf, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{op}: {name} is a {type(value).__name__}; expected an int")
    if value < least:
        raise ValueError(f"{op}: {name} is {value}; expected {least} or more")
    if value > most:
        raise ValueError(f"{op}: {name} is {value}; expected {most} or less")


def optional_integer(op: str, name: str, value: int | None, least: float = -math.inf) -> None:
    if value is not None:
        integer(op, name, value, least)


def one_of(op: str, name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{op}: {name} is {value!r}; expected one of {', '.join(map(repr, choices))}")


def no_gradient(op: str, **tensors: Tensor | None) -> None:
    for name, value in tensors.items():
        if value is not None and value.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{op}: {name} requires a gradient, which this op lacks; call it under torch.no_grad()")


class OutOfRange(ValueError, IndexError):
    """A label, position or slot points outside its tensor. torch raises IndexError for these."""


def in_range(op: str, name: str, values: Tensor, wrong: Tensor, expected: Callable[[], str]) -> None:
    """Raise if any of `wrong` is set. This waits for the device; compiled code asserts on the device instead.

    `expected` is a function since torch.compile cannot put a symbolic size into a string.
    """
    if torch.compiler.is_compiling():
        torch._assert_async(~wrong.any(), f"{op}: {name} is out of range")
    elif not wrong.is_meta and wrong.any():
        raise OutOfRange(f"{op}: {name} holds {values[wrong][0].item()}; expected {expected()}")
