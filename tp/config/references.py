"""Which texts of a config hold a ``${...}``, and why one may have no value. `interpolation` resolves them."""

from collections.abc import Iterator
from typing import Any

from tp.config.node import Key

DATA_FOLDERS = ("GSM8K_DATA_DIR", "ALPACA_DATA_DIR", "QA_RL_DATA_DIR")


class Unresolved(Exception):
    """A reference of a known form that has no value."""


class Unset(Unresolved):
    def __init__(self, variable: str, has_default: bool) -> None:
        super().__init__(f"{variable} is not set; export it, or set it in the profile's env")
        self.needed_data = variable in DATA_FOLDERS and not has_default


def holding_references(data: Any, key: Key = ()) -> Iterator[Key]:
    if isinstance(data, str) and "${" in data:
        yield key
    elif isinstance(data, dict | list):
        members = data.items() if isinstance(data, dict) else enumerate(data)
        for part, item in members:
            yield from holding_references(item, (*key, part))
