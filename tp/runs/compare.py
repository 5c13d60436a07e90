"""What differs between runs, and which did best."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tp.runs.run import Run
from tp.runs.status import Status, statuses


@dataclass(frozen=True)
class ComparedRun:
    run: Run
    status: Status
    step: int | None
    config: dict[str, Any]
    """Only the keys that differ between the compared runs."""
    metrics: dict[str, float | None]
    """The latest value of each. It is None where that was not finite."""
    shared: Mapping[str, Any] = field(default_factory=dict)
    """The keys in which all the compared runs agree."""

    @property
    def objective(self) -> float | None:
        return None if self.status.damaged else self.metrics.get(self.run.record.objective)

    @property
    def is_ranked(self) -> bool:
        """The last value of a run that failed or is unfinished is no result."""
        return self.status.state == "completed" and self.objective is not None


def comparable(value: Any) -> str:
    """Equal for settings that mean the same, as 1 and 1.0 do."""
    text = json.dumps(value, default=str)
    return json.dumps(json.loads(text, parse_float=_whole_if_so), sort_keys=True)


def _whole_if_so(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Dotted keys. A list of mappings, such as the rewards, is numbered; another list is one value."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = {str(index): item for index, item in enumerate(value)}
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat


def compare(runs: Sequence[Run]) -> list[ComparedRun]:
    found = statuses(runs)
    configs = {run: flatten(run.config().values) for run, status in zip(runs, found, strict=True) if not status.damaged}
    keys = dict.fromkeys(key for config in configs.values() for key in config)
    varying = [key for key in keys if len({comparable(config.get(key)) for config in configs.values()}) > 1]
    entries = []
    for run, status in zip(runs, found, strict=True):
        progress = run.progress()
        config = {key: configs[run].get(key) for key in varying} if run in configs else {}
        shared = {key: value for key, value in configs.get(run, {}).items() if key not in config}
        entries.append(ComparedRun(run, status, progress.step, config, progress.latest, shared))
    return entries


def ranked(entries: Sequence[ComparedRun]) -> list[ComparedRun]:
    """Best first, by the latest value of the objective. All completed runs come before the others."""

    def place(entry: ComparedRun) -> tuple[int, float]:
        if entry.objective is None:
            return 2, 0
        return int(not entry.is_ranked), -entry.objective if entry.run.record.maximize else entry.objective

    return sorted(entries, key=place)
