"""Sections that lack some values: those that are wrong, and those that only the node will know.

Reading such a key raises `NotKnownYet`. This is the only code that goes behind pydantic's back to make them.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from tp.config.schema import NotKnownYet


def known_values(section: BaseModel) -> dict[str, Any]:
    return dict(section.__dict__)


def set_if_known(section: BaseModel, key: str, value: Callable[[], Any]) -> None:
    """For a section that is still being built. Where ``value`` raises `NotKnownYet`, the section lacks the key."""
    section.__dict__.pop(key, None)
    with suppress(NotKnownYet):
        section.__dict__[key] = value()
