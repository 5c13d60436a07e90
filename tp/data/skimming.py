"""Which rows of a large source the login node reads in full. It only parses the others, and counts them."""

import time
from collections.abc import Hashable
from typing import Any

from tp.data.columns import prompt_names
from tp.data.rows import Row, column_name
from tp.data.source_config import SourceConfig

_FIRST_ROWS = 10_000
_LEAST_ROWS = 200
_SECONDS = 3.0
_SMALL_BYTES = 10 << 20
"""A source up to this size is read to its end, however long that takes."""
_TELLING = {"", " ", "false", "False", "FALSE"}


class Skimmer:
    """It wants the first rows, the first row of each outline, and each row whose prompt may be a watched one."""

    def __init__(self, config: SourceConfig, size: int, watched: set[str]) -> None:
        self._prompt_names = prompt_names(config)
        self._watched = watched
        self._deadline = time.monotonic() + _SECONDS if size > _SMALL_BYTES else None
        self._outlines: set[Hashable] = set()
        self._prompt_columns: dict[tuple[str, ...], str | None] = {}
        self._seen = 0
        self.leads: set[str] = set()
        """How the prompts of the wanted rows begin."""
        self.skimmed = 0

    @property
    def is_out_of_time(self) -> bool:
        return self._deadline is not None and self._seen > _LEAST_ROWS and time.monotonic() > self._deadline

    def wants(self, row: Row) -> bool:
        self._seen += 1
        names = tuple(row.values)
        outline = names, *map(_outline, row.values.values())
        is_wanted = self._seen <= _FIRST_ROWS or row.problem is not None or outline not in self._outlines
        if is_wanted:
            self._outlines.add(outline)
            self.leads.add(self._lead(names, row.values))
        elif not (self._watched and self._lead(names, row.values) in self._watched):
            self.skimmed += 1
            return False
        return True

    def _lead(self, names: tuple[str, ...], values: dict[str, Any]) -> str:
        if names not in self._prompt_columns:
            spelled = {column_name(name): name for name in names}
            self._prompt_columns[names] = next((spelled[one] for one in self._prompt_names if one in spelled), None)
        cell = values.get(self._prompt_columns[names] or "")
        if isinstance(cell, list):
            turns = (turn for turn in cell if isinstance(turn, dict) and "system" not in turn.values())
            cell = next((turn.get("content") or turn.get("value") for turn in turns), "")
        return str(cell).strip()


def _outline(cell: Any) -> Hashable:
    """What may make a row read otherwise than its neighbours."""
    if type(cell) is str:
        return cell if cell in _TELLING else "</think>" in cell
    if type(cell) is list:
        turns = [(*turn, str(turn.get("role")), _outline(turn.get("content"))) for turn in cell if type(turn) is dict]
        return frozenset(turns), *turns[-1:], not cell
    return str(cell) if type(cell) is bool else type(cell).__name__
