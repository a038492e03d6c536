"""A model's config is never switched to an implementation of ours, since other models may share it."""

from typing import Any


class ConfigNaming:
    """A config in all but its attention implementation. It also carries the positions that mark packed documents."""

    def __init__(self, config: Any, implementation: str, packed_positions: Any = None) -> None:
        self.config, self._attn_implementation, self.packed_positions = config, implementation, packed_positions

    def __getattr__(self, name: str) -> Any:
        return getattr(self.config, name)

    def get_text_config(self, *_: Any, **__: Any) -> "ConfigNaming":
        return self
