"""Metrics and sample completions: written by rank 0, read by anyone."""

import json
import math
import re
import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, SupportsFloat

from tp.runs.evaluations import read_evaluations
from tp.runs.files import append_lines, read_lines, replace_lines
from tp.runs.health import Health
from tp.runs.records import Alert, Progress
from tp.runs.run import Run

Row = dict[str, Any]
_SAMPLES_FILE = re.compile(r"step_([0-9]+)\.jsonl(\.gz)?")


def read_metrics(run_dir: Path) -> list[Row]:
    """One row a step, in order. Steps that were replayed after a restart appear once."""
    steps: dict[int, Row] = {}
    for line in read_lines(run_dir / "metrics.jsonl"):
        if isinstance(last := line.get("rewind"), int):
            steps = {step: row for step, row in steps.items() if step <= last}
        elif isinstance(line.get("step"), int):
            steps.setdefault(line["step"], {}).update(line)
    for evaluation in read_evaluations(run_dir):
        steps.setdefault(evaluation.step, {"step": evaluation.step}).update(evaluation.metrics)
    return [steps[step] for step in sorted(steps)]


def metrics_faults(run_dir: Path) -> list[str]:
    """Each stretch of lines that cannot be read. The one torn line of a writer that was killed is none."""
    path = run_dir / "metrics.jsonl"
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    rows = [_row(line) for line in lines]
    faults = []
    for is_whole, stretch in groupby(range(len(rows)), key=lambda number: rows[number] is not None):
        numbers = list(stretch)
        first, last = numbers[0], numbers[-1]
        is_last_write = last + 1 == len(rows) or "rewind" in (rows[last + 1] or {})
        is_part_of_one_row = first == last and lines[first].count(b"{") == 1 and b"\0" not in lines[first]
        is_torn = is_last_write and is_part_of_one_row
        if not (is_whole or is_torn):
            place = f"line {first + 1}" if first == last else f"lines {first + 1} to {last + 1}"
            faults.append(f"{path} is damaged in {place}, so some steps' metrics may be missing")
    return faults


def _row(line: bytes) -> Row | None:
    with suppress(ValueError):
        row = json.loads(line) if line.strip() else {}
        return row if isinstance(row, dict) else None
    return None


def read_alerts(run: Run) -> tuple[Alert, ...]:
    recorded = run.progress().alerts
    return Health(read_metrics(run.dir)).alerts() if recorded is None else recorded


def sample_steps(run_dir: Path) -> list[int]:
    names = (_SAMPLES_FILE.fullmatch(file.name) for file in run_dir.glob("samples/step_*"))
    return sorted({int(name[1]) for name in names if name})


def read_samples(run_dir: Path, step: int) -> list[Row]:
    return [row for file in samples_files(run_dir, step) for row in read_lines(file)]


def samples_files(run_dir: Path, step: int) -> tuple[Path, Path]:
    """The plain one, and the compressed one. Either may be absent."""
    return run_dir / "samples" / f"step_{step}.jsonl", run_dir / "samples" / f"step_{step}.jsonl.gz"


def _number(value: SupportsFloat | None) -> float | None:
    """JSON has no NaN and no infinity."""
    if value is None or type(value) is int:
        return value
    return float(value) if math.isfinite(value) else None


class MetricsWriter:
    def __init__(self, run_dir: Path) -> None:
        self._dir = run_dir
        self.progress = Progress()
        self._recent: deque[tuple[int, float]] = deque(maxlen=20)
        self._health = Health()

    def log(self, step: int, metrics: Mapping[str, SupportsFloat | None]) -> None:
        values = {name: _number(value) for name, value in metrics.items()}
        append_lines(self._dir / "metrics.jsonl", [{"step": step, **values}])
        if not self._recent or step > self._recent[-1][0]:
            self._recent.append((step, time.monotonic()))
        (first, began), (last, ended) = self._recent[0], self._recent[-1]
        pace = (ended - began) / (last - first) if last > first else values.get("perf/step_s")
        self._health.add(step, values)
        self.report(
            step=last,
            latest=self.progress.latest | values,
            step_seconds=pace or self.progress.step_seconds,
            alerts=self._health.alerts(),
        )

    def log_samples(self, step: int, samples: Iterable[Mapping[str, Any]], *, compressed: bool = False) -> None:
        plain, gzipped = samples_files(self._dir, step)
        file = gzipped if compressed else plain
        file.parent.mkdir(exist_ok=True)
        rows = ({key: _number(v) if isinstance(v, float) else v for key, v in row.items()} for row in samples)
        append_lines(file, ({"step": step, **row} for row in rows))

    def forget_samples(self, step: int, split: str) -> None:
        for file in filter(Path.exists, samples_files(self._dir, step)):
            replace_lines(file, [row for row in read_lines(file) if row.get("split") != split])

    def rewind(self, step: int) -> None:
        if (self._dir / "metrics.jsonl").exists():
            append_lines(self._dir / "metrics.jsonl", [{"rewind": step}])
        for later in sample_steps(self._dir):
            if later > step:
                for file in samples_files(self._dir, later):
                    file.unlink(missing_ok=True)
        rows = read_metrics(self._dir)
        latest = {name: value for row in rows for name, value in row.items()}
        self._recent.clear()
        self._health = Health(rows)
        self.report(step=latest.pop("step", None), latest=latest, alerts=self._health.alerts())

    def report(self, **changes: Any) -> None:
        self.progress = self.progress.but(**changes)
        self.progress.write(self._dir / "progress.json")
