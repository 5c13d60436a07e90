"""A layout of rows that tp is taught to read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class DataLayout:
    name: str
    columns: tuple[str, ...]
    """A row that has all of these is offered to `convert`, unless the config maps one of them by a key."""
    convert: Callable[[dict[str, Any]], dict[str, Any] | None]
    """Gives the row under the columns that tp knows, or None where it is not of this layout after all.

    It raises `InputError` for a row that is broken.
    """
