"""A function of ours in front of one of transformers', for as long as it is needed."""

import functools
from collections.abc import Callable
from typing import Any


class Interception:
    """While it is installed, a call to `owner.name(...)` becomes `function(stock, ...)`."""

    def __init__(self, function: Callable[..., Any], name: str, owner: Any) -> None:
        self.function, self.name, self.owner = function, name, owner
        self.wrapper: Any = None

    def install(self) -> None:
        if self.wrapper is not None:
            return
        stock = getattr(self.owner, self.name)

        @functools.wraps(stock)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return self.function(stock, *args, **kwargs)

        self.wrapper = wrapper
        setattr(self.owner, self.name, wrapper)

    def remove(self) -> None:
        """A wrapper that has been wrapped in turn stays, so `function` has to know when to do nothing."""
        if getattr(self.owner, self.name) is self.wrapper:
            setattr(self.owner, self.name, self.wrapper.__wrapped__)
            self.wrapper = None
