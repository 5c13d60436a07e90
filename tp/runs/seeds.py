"""Runs that differ only by their seed, as a mean and a spread."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from tp.runs.compare import ComparedRun, comparable


@dataclass(frozen=True)
class Spread:
    mean: float
    std: float | None
    """The sample standard deviation, which a single run does not have."""
    min: float
    max: float
    count: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(fmean(values), stdev(values) if len(values) > 1 else None, min(values), max(values), len(values))


@dataclass(frozen=True)
class RunGroup:
    settings: dict[str, Any]
    entries: list[ComparedRun]

    @property
    def completed(self) -> list[ComparedRun]:
        return [entry for entry in self.entries if entry.status.state == "completed"]

    @property
    def is_ranked(self) -> bool:
        """A setting under which some seeds failed would look better than it is."""
        return all(entry.is_ranked for entry in self.entries)

    @property
    def objective(self) -> Spread | None:
        return self.spread(self.entries[0].run.record.objective)

    def spread(self, metric: str) -> Spread | None:
        """Of the completed runs' last values."""
        values = [value for entry in self.completed if (value := entry.metrics.get(metric)) is not None]
        return Spread.of(values) if values else None

    def diverged(self, metric: str) -> int:
        """The completed runs that `spread` leaves out, since their last value was not finite."""
        return sum(metric in entry.metrics and entry.metrics[metric] is None for entry in self.completed)


def is_seed(key: str) -> bool:
    return key.rpartition(".")[2].rpartition("_")[2] == "seed"


def grouped(entries: Sequence[ComparedRun], keys: Sequence[str]) -> list[RunGroup]:
    """By their values for these keys, the best mean first. Damaged runs are left out."""
    groups: dict[str, RunGroup] = {}
    for entry in entries:
        if not entry.status.damaged:
            settings = {key: entry.config.get(key, entry.shared.get(key)) for key in keys}
            groups.setdefault(comparable(settings), RunGroup(settings, [])).entries.append(entry)

    def place(group: RunGroup) -> tuple[int, float]:
        if (objective := group.objective) is None:
            return 2, 0
        return int(not group.is_ranked), -objective.mean if group.entries[0].run.record.maximize else objective.mean

    return sorted(groups.values(), key=place)


def band(curves: Iterable[Mapping[int, float]], most: int | None = None) -> dict[int, Spread]:
    """At the steps that all curves have. A mean over fewer of them would jump where one ends.

    With ``most``, it takes only every few of those steps, and the last.
    """
    curves = list(curves)
    steps = sorted(set(curves[0]).intersection(*curves[1:])) if curves else []
    if most and len(steps) > most:
        steps = steps[:: -(-len(steps) // most)] + steps[-1:]
    return {step: Spread.of([curve[step] for curve in curves]) for step in steps}
