"""A config.json as a family gets it. It notes which keys are read, so that none is ignored without a word."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any


class ModelConfig(Mapping[str, Any]):
    def __init__(self, values: Mapping[str, Any], read: set[str] | None = None, prefix: str = "") -> None:
        self._values = values
        self._prefix = prefix
        self.read = set() if read is None else read
        """Those of ``text_config`` are dotted."""

    def __getitem__(self, key: str) -> Any:
        self.read.add(self._prefix + key)
        value = self._values[key]
        is_nested = key == "text_config" and isinstance(value, dict)
        return ModelConfig(value, self.read, "text_config.") if is_nested else value

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def with_defaults(config: Any, defaults: dict[str, Any]) -> Mapping[str, Any]:
    """A copy, as by ``defaults | dict(config)``, would count as reading every key."""
    return ChainMap(config, defaults)
