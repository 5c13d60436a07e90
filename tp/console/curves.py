"""Curves from the logs that only grow. Each line is read once, and a long curve is sent as a few hundred points."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from tp.console.files import Stamp, own, stamp
from tp.console.index import RunRow
from tp.runs.evaluations import EvaluationRecord
from tp.runs.follow import Tail
from tp.runs.run import Run

POINTS = 600

Line = dict[str, Any]


class Curve(NamedTuple):
    x: NDArray[np.float64]
    y: NDArray[np.float64]
    lost: NDArray[np.float64] = np.empty(0)
    """The steps at which the value was not finite."""

    def between(self, start: float, end: float) -> "Curve":
        """With one point beyond each end, so that the line reaches the edges."""
        span = slice(max(0, np.searchsorted(self.x, start) - 1), np.searchsorted(self.x, end, "right") + 1)
        return Curve(self.x[span], self.y[span], self.lost[(start <= self.lost) & (self.lost <= end)])

    def thinned(self) -> dict[str, Any]:
        """Means of ``width`` points each. Their extremes come too, so that a spike of one step is never lost."""
        width = -(-len(self.x) // POINTS)
        at_end = self.lost[self.lost > self.x[-1]] if width else self.lost
        ends = {
            "last": self.y[-1].item() if width and not len(at_end) else None,
            "lost": [*self.lost[: -1 : 1 + len(self.lost) // POINTS].tolist(), *self.lost[-1:].tolist()],
            "lostSince": at_end[0].item() if len(at_end) else None,
        }
        if width <= 1:
            return {"x": self.x.tolist(), "y": self.y.tolist(), "width": 1, **ends}
        starts = np.arange(0, len(self.x), width)
        sizes = np.diff(starts, append=len(self.x))
        return {
            "x": self.x[starts + sizes - 1].tolist(),
            "y": (np.add.reduceat(self.y, starts) / sizes).tolist(),
            "low": np.minimum.reduceat(self.y, starts).tolist(),
            "high": np.maximum.reduceat(self.y, starts).tolist(),
            "width": width,
            **ends,
        }


class Curves:
    """`tp.runs.metrics.read_metrics` in columns. Lines with the same keys are the rows of one table of numbers."""

    def __init__(self, path: Path, shape: Callable[[Line], Line] | None = None) -> None:
        self._path = path
        self._shape = shape
        self._lock = Lock()
        self._seen: Stamp | None = None
        self.evaluations: Sequence[EvaluationRecord] = ()
        self._start_over()

    def _start_over(self) -> None:
        self._tail = Tail(self._path)
        self._torn = ""
        self._count = 0
        self._tables: dict[tuple[str, ...], array[float]] = {}

    def refresh(self) -> "Curves":
        with self._lock:
            seen = stamp(self._path)
            before = self._seen
            if seen != before:
                if before and (not seen or seen.inode != before.inode or seen.size < before.size):
                    self._start_over()
                for line in self._new_lines():
                    if type(line.get("step")) is int:
                        self._add(line)
                    elif type(last := line.get("rewind")) is int:
                        self._rewind(last)
                self._seen = seen
        return self

    def names(self) -> set[str]:
        with self._lock:
            logged = {name for keys, table in self._tables.items() if table for name in keys} - {"step"}
        return logged.union(*(evaluation.metrics for evaluation in self.evaluations))

    def curve(self, name: str) -> Curve:
        """In order of step. Of two values for a step the later counts."""
        with self._lock:
            parts = [self._rows(k)[:, [k.index("step"), k.index(name), -1]] for k in self._tables if name in k]
        later = [(one.step, one.metrics[name], np.inf) for one in self.evaluations if name in one.metrics]
        steps, values, numbers = np.concatenate([*parts, np.array(later, float).reshape(-1, 3)]).T
        order = np.lexsort((numbers, steps))
        steps = steps[order]
        values = values[order]
        counts = np.diff(steps, append=np.inf) != 0
        finite = np.isfinite(values)
        return Curve(steps[counts & finite], values[counts & finite], steps[counts & ~finite])

    def _new_lines(self) -> Iterator[Line]:
        for block in self._tail.read():
            *whole, self._torn = (self._torn + block).split("\n")
            for text in whole:
                try:
                    line = orjson.loads(text)
                    if type(line) is dict:
                        yield self._shape(line) if self._shape else line
                except (ValueError, TypeError, KeyError, AttributeError):
                    continue

    def _add(self, line: Line) -> None:
        self._count += 1
        keys = tuple(line)
        table = self._tables.get(keys)
        if table is None:
            table = self._tables[keys] = array("d")
        values = [*line.values(), self._count]
        try:
            table.fromlist(values)
        except TypeError:
            table.fromlist([value if isinstance(value, int | float) else np.nan for value in values])

    def _rewind(self, last: int) -> None:
        for keys in self._tables:
            rows = self._rows(keys)
            self._tables[keys] = array("d", rows[rows[:, keys.index("step")] <= last].tobytes())

    def _rows(self, keys: tuple[str, ...]) -> NDArray[np.float64]:
        """[lines, keys + 1], with the line's number last. It is a view, and the table cannot grow while it lives."""
        return np.frombuffer(self._tables[keys]).reshape(-1, len(keys) + 1)


def metrics_of(row: RunRow) -> Curves:
    with _OPENING:
        curves = _metrics(own(row.run, row.run.dir / "metrics.jsonl"))
    curves.evaluations = row.evaluations
    return curves.refresh()


def hardware_of(run: Run) -> dict[str, dict[str, Curve]]:
    """By reading, and then by node, against seconds since the epoch. The GPUs of a single node are told apart."""
    files = sorted(own(run, run.dir / "nodes").glob("*.jsonl"))
    charts: dict[str, dict[str, Curve]] = {}
    for file in files:
        curves = _node(own(run, file), len(files) == 1).refresh()
        for name in sorted(curves.names()):
            reading, _, gpu = name.partition(":")
            charts.setdefault(reading, {})[f"GPU {gpu}" if gpu else file.stem] = curves.curve(name)
    return {title: charts[reading] for reading, title in _READINGS.items() if reading in charts}


_READINGS = {
    "utilization": "GPU use, %",
    "memory_gib": "GPU memory, GiB",
    "power_w": "GPU power, W",
    "cpu_percent": "CPU use of the node, %",
    "ram_gib": "Main memory of the node, GiB",
}
_OPENING = Lock()  # or two requests at once would each parse a long run
_metrics = lru_cache(maxsize=64)(Curves)


@lru_cache(maxsize=512)
def _node(path: Path, each_gpu: bool) -> Curves:
    def shape(line: Line) -> Line:
        readings: dict[str, list[float]] = {}
        for number, gpu in enumerate(line.pop("gpus", ())):
            for name, value in gpu.items():
                readings.setdefault(f"{name}:{number}" if each_gpu else name, []).append(value)
        return line | {name: sum(each) / len(each) for name, each in readings.items()} | {"step": int(line["time"])}

    return Curves(path, shape)
