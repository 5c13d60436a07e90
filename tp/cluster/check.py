"""One line of `tp doctor`'s report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    name: str
    result: Literal["ok", "note", "warning", "failed"]
    detail: str
