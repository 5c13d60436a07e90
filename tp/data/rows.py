"""What the file readers yield, and how cells and column names are understood."""

import json
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any


class BadRow(Exception):
    """Why one row cannot be used. Whoever catches it adds the file and row."""


@dataclass(frozen=True, slots=True)
class Row:
    origin: str
    values: dict[str, Any]
    problem: str | None = None
    """Why it is broken, where the rows after it can still be read."""


def column_name(name: str) -> str:
    """The spelling under which columns are compared: ``Ground Truth`` is ``ground_truth``."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip()).lower()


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
