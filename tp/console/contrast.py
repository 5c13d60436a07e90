"""Several runs together: how their settings differ, and how a sweep ranks them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from tp.console.curves import POINTS, metrics_of
from tp.console.index import RunRow
from tp.console.wording import setting_text, unicode
from tp.runs.compare import ComparedRun, comparable, ranked
from tp.runs.run import Run
from tp.runs.seeds import RunGroup, band, grouped, is_seed

_MOST_BANDS = 6
_CROWDED = 0.02
"""Of an axis. Two values that are nearer than this would overprint."""


def differences(rows: Sequence[RunRow]) -> dict[str, list[str | None]]:
    """The keys whose values differ, with None where a run has no such key. Those that all runs have come first."""
    sound = [row for row in rows if row.record]
    keys = dict.fromkeys(key for row in sound for key in row.config)
    varying = [key for key in keys if len({comparable(row.config.get(key)) for row in sound}) > 1]
    table = {key: [setting_text(row.config[key]) if key in row.config else None for row in rows] for key in varying}
    return dict(sorted(table.items(), key=lambda item: item[1].count(None)))


@dataclass(frozen=True)
class Ranking:
    """The runs of one sweep, none of them damaged."""

    id: str
    rows: Sequence[RunRow]

    @property
    def objective(self) -> str:
        return self.rows[0].run.record.objective

    @property
    def maximize(self) -> bool:
        return self.rows[0].run.record.maximize

    @property
    def created(self) -> float:
        return self.rows[0].run.record.created

    @property
    def states(self) -> Counter[str]:
        return Counter(sorted(row.state for row in self.rows))

    @cached_property
    def swept(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row.run.record.varied))

    @cached_property
    def _entries(self) -> dict[Run, tuple[RunRow, ComparedRun]]:
        return {
            row.run: (
                row,
                ComparedRun(row.run, row.status, row.progress.step, row.run.record.varied, row.progress.latest),
            )
            for row in sorted(self.rows, key=lambda row: row.id)
        }

    @cached_property
    def places(self) -> list[tuple[RunRow, float | None, int | None]]:
        """Each run with its objective and its place, as `tp compare` has them. Only completed runs have a place."""
        entries = ranked([entry for _, entry in self._entries.values()])
        return [
            (self._entries[entry.run][0], entry.objective, place if entry.is_ranked else None)
            for place, entry in enumerate(entries, 1)
        ]

    @cached_property
    def groups(self) -> list[RunGroup]:
        """Of the runs that differ only in their seed. Empty where no seed is swept."""
        others = [key for key in self.swept if not is_seed(key)]
        return grouped([entry for _, entry in self._entries.values()], others) if others != self.swept else []

    @property
    def banded(self) -> list[RunGroup]:
        return self.groups[:_MOST_BANDS]

    def scatter(self) -> dict[str, Any]:
        scored = [(row, value, place) for row, value, place in self.places if value is not None]
        return {
            "objective": self.objective,
            "runs": [
                {"id": row.id, "value": value, "final": row.state == "completed", "place": place}
                for row, value, place in scored
            ],
            "keys": [_axis(key, [row.run.record.varied.get(key, "") for row, *_ in scored]) for key in self.swept],
        }

    def bands(self) -> dict[str, list[dict[str, Any]]]:
        logged = {name for group in self.banded for entry in group.completed for name in entry.metrics}
        metrics = dict.fromkeys([self.objective, "train/reward" if "train/reward" in logged else "train/loss"])
        return {name: [self._band(group, name) for group in self.banded] for name in metrics if name in logged}

    def _band(self, group: RunGroup, metric: str) -> dict[str, Any]:
        curves = (metrics_of(self._entries[entry.run][0]).curve(metric) for entry in group.completed)
        spreads = band((dict(zip(curve.x.tolist(), curve.y.tolist(), strict=True)) for curve in curves), POINTS)
        return {
            "name": unicode(" ".join(map(str, group.settings.values()))),
            "x": list(spreads),
            "mean": [spread.mean for spread in spreads.values()],
            "std": [spread.std or 0 for spread in spreads.values()],
        }


def sweeps(rows: Sequence[RunRow]) -> dict[str, Ranking]:
    """The newest first."""
    members: dict[str, list[RunRow]] = {}
    for row in rows:
        if row.record and row.record.sweep:
            members.setdefault(row.record.sweep, []).append(row)
    rankings = sorted((Ranking(name, own) for name, own in members.items()), key=lambda ranking: -ranking.created)
    return {ranking.id: ranking for ranking in rankings}


def _axis(key: str, typed: list[str]) -> dict[str, Any]:
    """Values that no scale keeps apart, such as 0 beside 0.001 and 0.1, stand at even steps in their order."""
    numbers = [number for text in typed if (number := _number(text)) is not None]
    if numbers and len(numbers) == len(typed):
        distinct = sorted(set(numbers))
        if distinct[0] > 0 and distinct[-1] >= 10 * distinct[0]:
            return {"key": key, "scale": "log", "values": numbers}
        gaps = [later - earlier for earlier, later in pairwise(distinct)]
        is_grid = len(distinct) <= 12
        if not (is_grid and gaps and min(gaps) < _CROWDED * sum(gaps)):
            return {"key": key, "scale": "linear", "values": numbers}
    return {"key": key, "scale": "category", "values": typed, "order": sorted(set(typed), key=_order)}


def _order(text: str) -> tuple[int, float, str]:
    """null, then numbers by their size, then other text."""
    number = _number(text)
    if number is not None:
        return 1, number, text
    return 0 if text in ("null", "~", "") else 2, 0, text


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None
