"""A function of ours in front of one of transformers', for as long as it is needed."""

import functools
from collections.abc import Callable
from typing import Any


class Interception:
    """While it is installed, a call to `owner.name(...)` becomes `function(stock, ...)`, for each of the owners."""

    def __init__(self, function: Callable[..., Any], name: str, owners: Callable[[], list[Any]]) -> None:
        self.function, self.name, self.owners = function, name, owners
        self._stock: dict[Any, Any] = {}  # by the wrapper that stands in front of it

    def install(self) -> None:
        for owner in self.owners():
            if (stock := getattr(owner, self.name)) not in self._stock:
                setattr(owner, self.name, self._wrapper(stock))

    def remove(self) -> None:
        """A wrapper that another library has wrapped in turn stays, so `function` has to know when to do nothing."""
        for owner in self.owners():
            if (wrapper := getattr(owner, self.name)) in self._stock:
                setattr(owner, self.name, self._stock[wrapper])

    def _wrapper(self, stock: Any) -> Any:
        @functools.wraps(stock)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return self.function(stock, *args, **kwargs)

        self._stock[wrapper] = stock
        return wrapper
