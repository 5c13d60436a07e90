"""Several runs together: how their settings differ, and how a sweep ranks them."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tp.console.index import RunRow
from tp.console.wording import setting_text
from tp.runs.compare import ComparedRun, ranked


def differences(rows: Sequence[RunRow]) -> dict[str, list[str | None]]:
    """The keys whose values differ, with None where a run has no such key. Those that all runs have come first."""
    sound = [row for row in rows if row.record]
    keys = dict.fromkeys(key for row in sound for key in row.config)
    varying = [key for key in keys if len({json.dumps(row.config.get(key)) for row in sound}) > 1]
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
    def places(self) -> list[tuple[RunRow, float | None]]:
        """Each run with its objective, the best first, as `tp compare` has them."""
        rows = {row.run: row for row in sorted(self.rows, key=lambda row: row.id)}
        entries = [
            ComparedRun(run, row.status, row.progress.step, {}, row.progress.latest) for run, row in rows.items()
        ]
        return [(rows[entry.run], entry.objective) for entry in ranked(entries)]

    def scatter(self) -> dict[str, Any]:
        scored = [(row, value) for row, value in self.places if value is not None]
        return {
            "objective": self.objective,
            "runs": [{"id": row.id, "value": value, "final": row.state == "completed"} for row, value in scored],
            "keys": [_axis(key, [row.run.record.varied.get(key, "") for row, _ in scored]) for key in self.swept],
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
    try:
        numbers = [float(text) for text in typed]
    except ValueError:
        numbers = []
    if not numbers or not all(map(math.isfinite, numbers)):
        return {"key": key, "scale": "category", "values": typed}
    wide = min(numbers) > 0 and max(numbers) >= 10 * min(numbers)
    return {"key": key, "scale": "log" if wide else "linear", "values": numbers}
