"""torch's walk over a model's modules, without its recursion.

A trainer walks a model about five times a step while the GPU waits, and DPO three times as often. With adapters that is
thousands of modules, each handed up through a generator for every level above it.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

_RECURSIVE = nn.Module.named_modules


def members(stock: Any) -> dict[str, Any]:
    return {"named_modules": named_modules} if stock.named_modules is _RECURSIVE else {}


def named_modules(
    self: nn.Module, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
) -> Iterator[tuple[str, nn.Module]]:
    """In torch's order, and as lazily: a module's children are looked at only after the caller has had it."""
    memo = set() if memo is None else memo
    stack: list[tuple[str, Iterator[tuple[str, Any]]]] = [("", iter([(prefix, self)]))]
    while stack:
        start, children = stack[-1]
        for name, module in children:
            if module is None:
                continue
            name = start + name
            if module is not self and (type(module).named_modules is not _RECURSIVE or "named_modules" in vars(module)):
                yield from module.named_modules(memo, name, remove_duplicate)
                continue
            if module in memo:
                continue
            if remove_duplicate:
                memo.add(module)
            yield name, module
            if module._modules:
                stack.append((name and f"{name}.", iter(module._modules.items())))
                break
        else:
            stack.pop()
