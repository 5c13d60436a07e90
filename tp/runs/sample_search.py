"""Sorts, filters and searches a run's samples, one step's file at a time."""

import json
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from xxhash import xxh3_64_hexdigest

from tp.errors import InputError, suggest
from tp.runs.metrics import Row

_ORDERS: dict[str, Callable[[float, float], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
_CONDITION = re.compile(r"\s*([^<>=!~]+?)\s*(>=|<=|!=|!~|==|=|>|<|~)\s*(.*?)\s*", re.DOTALL)
_SEARCHED = ("prompt", "completion", "error")


def prompt_id(prompt: Any) -> str:
    """Of a prompt's messages. So it is the same in every run, whatever the chat template."""
    return xxh3_64_hexdigest(json.dumps(prompt, sort_keys=True, default=str).encode())[:10]


def with_prompt_id(row: Row) -> Row:
    """The samples of a plugin, or of an older tp, have only the prompt itself."""
    return row if "prompt_id" in row or row.get("prompt") is None else row | {"prompt_id": prompt_id(row["prompt"])}


def group_of(row: Row) -> str:
    """Equal for the responses that were sampled together."""
    return json.dumps([row.get("step"), row.get("split"), row.get("group", row.get("prompt_id"))])


def as_text(value: Any) -> str:
    """A conversation has a line for each turn."""
    if isinstance(value, list) and value and all(isinstance(turn, dict) and "role" in turn for turn in value):
        return "\n".join(f"{turn['role']}{_seat(turn)}: {turn.get('content')}" for turn in value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _seat(turn: dict[str, object]) -> str:
    return f" (seat {turn['seat']})" if "seat" in turn else ""


@dataclass(frozen=True)
class Condition:
    key: str
    sign: str
    wanted: str

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _CONDITION.fullmatch(text)
        if match is None:
            examples = "reward>0.5, correct=false or completion~sorry; in a shell, put it in quotes"
            raise InputError(f"{text!r} is not a condition; write one such as {examples}")
        key, sign, wanted = match.groups()
        if sign in _ORDERS and _number(wanted) is None:
            raise InputError(f"{text!r} compares with {wanted!r}, which is no number; for text use = or ~")
        return cls(key, sign, wanted)

    def holds(self, row: Row) -> bool:
        value, number = row.get(self.key), _number(self.wanted)
        if self.sign in _ORDERS:
            amount = _amount(value)
            return amount is not None and number is not None and _ORDERS[self.sign](amount, number)
        if self.sign.endswith("~"):
            is_found = value is not None and self.wanted.casefold() in as_text(value).casefold()
        elif isinstance(value, bool) and number is None:
            is_found = self.wanted.lower() in (("true", "yes") if value else ("false", "no"))
        elif isinstance(value, int | float) and number is not None:
            is_found = value == number
        else:
            is_found = as_text(value) == (self.wanted if isinstance(value, str) else self.wanted.lower())
        return is_found != self.sign.startswith("!")


@dataclass(frozen=True)
class Matches:
    rows: list[Row] = field(default_factory=list)
    """The first, in the query's order."""
    counts: dict[int, int] = field(default_factory=dict)
    """Of all that match, by step."""
    read: int = 0
    keys: frozenset[str] = frozenset()

    @property
    def count(self) -> int:
        return sum(self.counts.values())

    def in_words(self) -> str:
        if not self.counts:
            return f"None of {self.read:,} samples matches"
        first, last = min(self.counts), max(self.counts)
        steps = f"step {first}" if first == last else f"steps {first} to {last}"
        return f"{self.count:,} of {self.read:,} samples match, in {steps}"


@dataclass(frozen=True)
class Query:
    conditions: tuple[Condition, ...] = ()
    search: str = ""
    """Text in the prompt, the completion or the error, in any case."""
    sort: str = ""
    """A key, whose highest value comes first. Without one the order is by step."""
    reverse: bool = False
    most: int | None = None

    def in_step(self, step: int, samples: Sequence[Row]) -> Matches:
        samples = [with_prompt_id(row | {"step": step}) for row in samples]
        rows = [row for row in samples if self._matches(row)]
        keys = frozenset(key for row in samples for key in row)
        return Matches(self._first(rows), {step: len(rows)} if rows else {}, len(samples), keys)

    def over(self, steps: Iterable[Matches]) -> Matches:
        """Joins what `in_step` found. It holds no more rows than are asked for, however many the run has."""
        rows: list[Row] = []
        counts: dict[int, int] = {}
        keys: frozenset[str] = frozenset()
        read = 0
        for step in steps:
            rows += step.rows
            rows = self._first(rows) if self.most else rows
            counts |= step.counts
            keys |= step.keys
            read += step.read
        return Matches(self._first(rows), counts, read, keys)

    def require_keys(self, found: Matches) -> None:
        for key in (self.sort, *(condition.key for condition in self.conditions)):
            if key and found.read and key not in found.keys:
                raise InputError(f"no sample has the key {key}; {suggest(key, sorted(found.keys))}")

    def _matches(self, row: Row) -> bool:
        if self.search and not any(Condition(key, "~", self.search).holds(row) for key in _SEARCHED):
            return False
        return all(condition.holds(row) for condition in self.conditions)

    def _first(self, rows: list[Row]) -> list[Row]:
        """Of equal values the later step comes first. A sample without the key comes last."""
        if not self.sort:
            return sorted(rows, key=lambda row: row["step"], reverse=self.reverse)[: self.most]
        rows = sorted(rows, key=lambda row: -row["step"])
        valued = [row for row in rows if row.get(self.sort) is not None]
        valued.sort(key=lambda row: _rank(row[self.sort]), reverse=not self.reverse)
        return [*valued, *(row for row in rows if row.get(self.sort) is None)][: self.most]


def _rank(value: Any) -> tuple[float, str]:
    amount = _amount(value)
    return (0, as_text(value)) if amount is None else (amount, "")


def _amount(value: Any) -> float | None:
    """A sample's value as a number. Data sets often keep theirs as text, as in the answer "21"."""
    if isinstance(value, int | float):
        return value
    number = _number(value) if isinstance(value, str) else None
    return number if number is not None and math.isfinite(number) else None


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
