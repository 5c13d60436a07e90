"""What a run's page shows besides curves and samples."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tp.console.curves import metrics_of
from tp.console.files import own, read
from tp.console.index import RunRow
from tp.console.wording import log_text
from tp.errors import InputError
from tp.runs.checkpoints import Checkpoint, Checkpoints
from tp.runs.metrics import read_alerts
from tp.runs.records import Alert, Attempt, Failure
from tp.runs.run import Run

_TAIL_BYTES = 1 << 17
_TAIL_LINES = 500
_BETWEEN_STEPS = ("validation", "save")


@dataclass(frozen=True)
class Phase:
    name: str
    seconds: float
    """In all steps together."""
    each: float
    share: float


def phases(row: RunRow) -> list[Phase]:
    """From the metrics ``perf/NAME_s``, the longest first. What a step spends in none of them is ``other``."""
    curves = metrics_of(row)
    timed = [name for name in curves.names() if name.startswith("perf/") and name.endswith("_s")]
    times = {name[5:-2]: curves.curve(name).y for name in timed if not name.endswith("_per_s")}
    spent = {name: (float(values.sum()), len(values)) for name, values in times.items() if len(values)}
    if "step" in spent and (within := [spent[name][0] for name in spent if name not in ("step", *_BETWEEN_STEPS)]):
        seconds, count = spent.pop("step")
        spent["other"] = (seconds - sum(within), count)
    spent = {name: pair for name, pair in spent.items() if pair[0] > 0}
    total = sum(seconds for seconds, _ in spent.values())
    found = [Phase(name, seconds, seconds / count, seconds / total) for name, (seconds, count) in spent.items()]
    return sorted(found, key=lambda phase: -phase.seconds)


def alerts(row: RunRow) -> tuple[Alert, ...]:
    if row.progress.alerts is not None or not row.record:
        return row.progress.alerts or ()
    with suppress(InputError):  # the curves say what is wrong with that file
        return read(row.run, row.run.dir / "metrics.jsonl", _alerts)
    return ()


def attempts(run: Run) -> tuple[Attempt, ...]:
    return read(run, run.dir / "history.json", _attempts)


def failure(row: RunRow) -> Failure | None:
    if row.state != "failed" or not (made := attempts(row.run)):
        return None
    return read(row.run, row.run.attempt(len(made) - 1).dir, _failure)


def checkpoints(run: Run) -> list[Checkpoint]:
    return read(run, Checkpoints(run.dir).folder, _checkpoints)


def log_tail(run: Run) -> str:
    return read(run, run.log, _tail)


def script(run: Run) -> str:
    return read(run, run.dir / "job.sbatch", _tail)


def settings(row: RunRow) -> list[tuple[str, Any, str | None]]:
    """Each key with its value and its origin. An older run has one origin for all the keys in a list."""

    def origin(key: str) -> str | None:
        while key and key not in row.origins:
            key = key.rpartition(".")[0]
        return row.origins.get(key)

    return [(key, value, origin(key)) for key, value in row.config.items()]


def _alerts(run: Run, file: Path) -> tuple[Alert, ...]:
    return read_alerts(run)


def _attempts(run: Run, file: Path) -> tuple[Attempt, ...]:
    return run.history().attempts


def _failure(run: Run, folder: Path) -> Failure | None:
    for file in folder.glob("failure.*.json"):
        own(run, file)
    return run.attempt(int(folder.name)).first_failure()


def _checkpoints(run: Run, folder: Path) -> list[Checkpoint]:
    for file in folder.glob("step_*/checkpoint.json"):
        own(run, file)
    return Checkpoints(run.dir).all()


def _tail(run: Run, path: Path) -> str:
    """Bounded in bytes too, since a progress bar can write megabytes without ending its line."""
    try:
        with path.open("rb") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            lines = log_text(file.read(_TAIL_BYTES).decode(errors="replace")).rstrip("\n").split("\n")
    except FileNotFoundError:
        return ""
    whole = lines[1:] if start and len(lines) > 1 else lines
    return "\n".join(whole[-_TAIL_LINES:])
