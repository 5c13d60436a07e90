"""Brings the metrics of a program that a method starts into the run's own, as they are written."""

import json
import math
from collections.abc import Callable
from pathlib import Path

from tp.runs.follow import Tail
from tp.runs.job import Job
from tp.runs.metrics import read_metrics

Metrics = dict[str, float | None]


class Relay:
    """Reads lines of ``{"step": 3, "data": {...}}``, where the step may be null, and of ``{"total": 100}``."""

    def __init__(self, job: Job, file: Path, rename: Callable[[Metrics], Metrics] = dict) -> None:
        self._job = job
        self._tail = Tail(file)
        self._rename = rename
        self._partial = ""
        self._step: int = max((row["step"] for row in read_metrics(job.dir)), default=0)

    def poll(self) -> None:
        if self._job.rank:
            return
        *lines, self._partial = (self._partial + "".join(self._tail.read())).split("\n")
        steps: dict[int, Metrics] = {}
        for line in filter(None, lines):
            try:
                record = json.loads(line)
                if "total" in record:
                    self._job.plan_steps(int(record["total"]))
                    continue
                values = {_text(name): _finite(value) for name, value in record["data"].items() if name != "step"}
                self._step = self._step + 1 if record["step"] is None else int(record["step"])
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
                continue  # torn by a kill
            steps.setdefault(self._step, {}).update(values)
        for step, metrics in steps.items():
            self._job.log(step, self._rename(metrics))


def _text(name: str) -> str:
    """``rewind`` would be read as an order to forget steps."""
    return "rewind_" if name == "rewind" else name.encode(errors="backslashreplace").decode()


def _finite(value: object) -> float | None:
    """What to do about a loss that is not finite is the program's own business."""
    return value if isinstance(value, int | float) and math.isfinite(value) else None
