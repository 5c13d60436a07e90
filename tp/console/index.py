"""Every run's records in memory, kept fresh with as little work for the file system and Slurm as will do."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from threading import Lock, Thread
from typing import Any

from tp.console.files import Stamp, own, stamp
from tp.errors import InputError
from tp.runs.compare import flatten
from tp.runs.evaluations import EvaluationRecord, read_evaluations
from tp.runs.records import Progress, RunRecord
from tp.runs.run import SWEEPS, Run
from tp.runs.status import Status, current_attempt, recorded, statuses

_WATCHED = ("run.json", "history.json", "config.json", "progress.json", "evals", "job.log")
_THOROUGH_PERIOD = 60.0
_SLURM_PERIOD = 15.0
_SLURM_GAP = 2.0
_SLURM_PATIENCE = 1.0


@dataclass(frozen=True)
class RunRow:
    """It is replaced, never changed, so identity tells whether there is news."""

    run: Run
    status: Status
    record: RunRecord | None = None
    """None for a damaged run."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """By dotted key."""
    origins: Mapping[str, str] = field(default_factory=dict)
    progress: Progress = field(default_factory=Progress)
    evaluations: Sequence[EvaluationRecord] = ()

    @cached_property
    def latest(self) -> dict[str, float | None]:
        """The last value of each metric, those of `tp eval` included."""
        by_step = sorted(self.evaluations, key=lambda evaluation: evaluation.step)
        return self.progress.latest | {name: value for one in by_step for name, value in one.metrics.items()}

    @property
    def id(self) -> str:
        return _shown(self.run.id)

    @property
    def state(self) -> str:
        return "damaged" if self.status.damaged else self.status.state


@dataclass
class _Watch:
    row: RunRow
    folder: Stamp | None
    files: dict[str, Stamp | None]
    guessed: bool
    """Its records name no end, and Slurm has not been asked since they changed."""


class RunIndex:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._watches: dict[str, _Watch] = {}
        self._lock = Lock()
        self._looked = self._asked = -float("inf")
        self._question: Thread | None = None

    def rows(self, *, thorough: bool = False) -> list[RunRow]:
        """Records are replaced by rename, so between thorough looks one stat of its folder covers an ended run."""
        with self._lock:
            if thorough := thorough or time.monotonic() > self._looked + _THOROUGH_PERIOD:
                self._looked = time.monotonic()
            looks = ((_shown(name), self._look(name, thorough)) for name in self._names())
            self._watches = {name: watch for name, watch in looks if watch}
        self._consult_slurm()
        with self._lock:
            return [watch.row for watch in self._watches.values()]

    def row(self, name: str) -> RunRow | None:
        """Only a name that the folder lists is looked up, so none can lead elsewhere."""
        if name not in self._watches:
            self.rows()
        with self._lock:
            known = self._watches.get(name)
            if not known or not (watch := self._look(known.row.run.id, True)):
                return None
            self._watches[name] = watch
        self._consult_slurm()
        return watch.row

    def _names(self) -> list[str]:
        try:
            return [
                name
                for name in os.listdir(self.folder)
                if name not in (SWEEPS, "lost+found") and not name.startswith(".")
            ]
        except FileNotFoundError:
            return []

    def _look(self, name: str, thorough: bool) -> _Watch | None:
        path = f"{self.folder}/{name}/"
        old = self._watches.get(_shown(name))
        folder = stamp(path)
        if old and not thorough and not old.row.status.active and folder and folder == old.folder:
            return old
        settled = None if folder and folder.young else folder
        files = {file: stamp(path + file) for file in _WATCHED}
        closed = folder and not files["run.json"] and not os.access(path, os.X_OK)
        if not (closed or files["run.json"] or files["history.json"] or files["progress.json"]):
            return None  # no run, or one that is being submitted
        log = files["job.log"]
        if log and log.regular:  # a status may quote it, but its growth is no news
            files["job.log"] = None
        changed = {file for file in _WATCHED if not old or files[file] != old.files[file]}
        if old and not changed:
            old.folder = settled
            return old
        run = Run(self.folder / name)
        try:
            for file, found in files.items():
                if found and not found.regular:
                    own(run, run.dir / file)
            row, guessed = _read(run, old if old and old.row.record else None, changed)
        except (InputError, OSError) as error:
            row = RunRow(run, Status("failed", str(error), damaged=True))
            guessed = False
        return _Watch(row, settled, files, guessed)

    def _consult_slurm(self) -> None:
        """In a thread of its own, since a busy controller can take a minute to answer."""
        with self._lock:
            waited = time.monotonic() - self._asked
            if waited < _SLURM_GAP or (self._question and self._question.is_alive()):
                return
            watches = [watch for watch in self._watches.values() if watch.guessed or watch.row.status.active]
            if not watches or (waited < _SLURM_PERIOD and not any(watch.guessed for watch in watches)):
                return
            self._asked = time.monotonic()
            self._question = question = Thread(target=self._ask, args=([w.row.run for w in watches],), daemon=True)
            question.start()
        question.join(_SLURM_PATIENCE)

    def _ask(self, runs: list[Run]) -> None:
        answers = statuses(runs)
        with self._lock:
            for run, answer in zip(runs, answers, strict=True):
                # Another `Run` stands there if its records have changed in the meantime.
                watch = self._watches.get(_shown(run.id))
                if watch and watch.row.run is run:
                    watch.guessed = False
                    if answer != watch.row.status:
                        watch.row = replace(watch.row, status=answer)


def _read(run: Run, old: _Watch | None, changed: set[str]) -> tuple[RunRow, bool]:
    if old and not changed & {"run.json", "history.json"}:
        row, guessed = old.row, old.guessed
    else:
        status = recorded(run)
        if status and status.damaged:
            raise InputError(status.reason)
        guessed = status is None
        status = status or _guess(run)
        row = replace(old.row if old else RunRow(run, status), run=run, status=status, record=run.record)
    if not old or "config.json" in changed:
        config = run.config()
        row = replace(row, config=flatten(config.values), origins=config.origins)
    if not old or changed & {"progress.json", "history.json"}:  # two quick last steps may have one stamp
        row = replace(row, progress=run.progress())
    if not old or "evals" in changed:
        for file in run.dir.glob("evals/*.json"):
            own(run, file)
        row = replace(row, evaluations=read_evaluations(run.dir))
    return row, guessed


def _guess(run: Run) -> Status:
    attempt = current_attempt(run)
    return Status("running" if attempt and attempt.outcome is None else "pending", "as far as its records tell")


def _shown(name: str) -> str:
    """A folder's name need not be Unicode."""
    return name.encode(errors="backslashreplace").decode()
