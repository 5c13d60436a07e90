"""What the file readers yield, and how cells and column names are understood."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any

MOST_CHARACTERS = 64 << 20
"""In a row. A million tokens take some 4 million, and a photo in base64 about as many."""
MOST_COLUMNS = 16_384
"""As many as Excel has."""
TOO_LONG = f"a row has over {MOST_CHARACTERS >> 20} million characters; check the line ends, or split it"
_FLAGS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)


class BadRow(Exception):
    """Why one row cannot be used. Whoever catches it adds the file and row."""


class LeftOut(Exception):
    """A sound row that is not for this method. The message follows "3 rows", and says that they are left out."""


@dataclass(frozen=True, slots=True)
class Row:
    origin: str
    values: dict[str, Any]
    problem: str | None = None
    """Why it is broken, where the rows after it can still be read."""


@lru_cache(1024)
def column_name(name: str) -> str:
    """The spelling under which columns are compared: ``Ground Truth`` is ``ground_truth``."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip()).lower()


def inside(value: Any, path: Sequence[str]) -> Any:
    for key in path:
        if isinstance(value, list):
            value = {str(place): item for place, item in enumerate(value)}
        value = value.get(key) if isinstance(value, dict) else None
    return value


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any) -> str:
    """A number reads as a person would type it: pandas turns 18 into 18.0, and Python writes 0.00001 as 1e-05."""
    if isinstance(value, str):
        return value
    if isinstance(value, float | Decimal):
        digits = format(Decimal(str(value)), "f")
        return digits.rstrip("0").removesuffix(".") if "." in digits else digits
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | list | dict) else str(value)


def as_flag(value: Any) -> bool | None:
    """None for what is neither true nor false. A table has these as text."""
    return _FLAGS.get(as_text(value).strip().lower())


def too_wide(origin: str, columns: int) -> str:
    return f"{origin}: has {columns:,} columns, and tp reads {MOST_COLUMNS:,}; put each example on a line of its own"
