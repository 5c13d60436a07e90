"""The folder of all runs: naming them and finding them."""

import os
import shlex
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from tp.errors import InputError, suggest
from tp.runs.records import SweepRecord
from tp.runs.run import SWEEPS, Run


@dataclass(frozen=True)
class Sweep:
    dir: Path

    @property
    def id(self) -> str:
        return self.dir.name

    def record(self) -> SweepRecord:
        if record := SweepRecord.read(self.dir / "sweep.json"):
            return record
        raise InputError(f"{self.dir} has no sweep.json, so it is not a sweep; see `tp job ls`")

    def runs(self) -> list[Run]:
        """Those that have not been deleted."""
        folders = (self.dir.parent.parent / name for name in self.record().runs)
        return [Run(folder) for folder in folders if folder.exists()]


@dataclass(frozen=True)
class RunStore:
    dir: Path

    def runs(self) -> list[Run]:
        """Oldest first. A damaged run is among them; its status says so."""
        names = [name for name in _names(self.dir) if os.path.exists(f"{self.dir}/{name}/run.json")]
        return sorted((Run(self.dir / name) for name in names), key=lambda run: (_created(run), run.id))

    def sweeps(self) -> list[Sweep]:
        return [Sweep(self.dir / SWEEPS / name) for name in _names(self.dir / SWEEPS)]

    def find(self, name: str) -> Run:
        """By its id, by its experiment's name (the latest run), by a unique start of its id, or by its folder."""
        found = self.find_any(name)
        if isinstance(found, Sweep):
            raise InputError(f"{found.id} is a sweep; name one of its runs, which `tp compare {found.id}` lists")
        return found

    def find_any(self, name: str) -> Run | Sweep:
        if not name:
            raise InputError("the run's name is empty; `tp job ls` lists the runs")
        for folder in map(Path, map(os.path.abspath, self._places(name))):
            if os.path.exists(folder / "run.json"):
                return Run(folder)
            if os.path.exists(folder / "sweep.json"):
                return Sweep(folder)
        if "/" in name:
            raise InputError(f"there is no run {name}, as it has no run.json; name a run's own folder, or its id")
        runs = self.runs()
        sweeps = self.sweeps()
        if own := [run for run in runs if _created(run) and run.record.experiment == name]:
            return own[-1]
        exact = [sweep for sweep in sweeps if sweep.id == name]
        like_sweeps = exact or [sweep for sweep in sweeps if sweep.id.startswith(name)]
        members = {member for sweep in like_sweeps for member in sweep.record().runs}
        like_runs = [run for run in runs if run.id.startswith(name) and run.id not in members and not exact]
        like: list[Run | Sweep] = [*like_sweeps, *like_runs]
        if len(like) == 1:
            return like[0]
        if like:
            ids = ", ".join(found.id for found in like[-4:])
            raise InputError(f"{name} is the start of {len(like)} ids, such as {ids}; type more of it")
        if not runs:
            raise InputError(f"there is no run {name}, nor any other, in {self.dir}; start one with `tp submit`")
        recent = [run for run in runs[-5:] if _created(run)]
        known = {run.id for run in recent} | {run.record.experiment for run in recent}
        raise InputError(f"there is no run {name} in {self.dir}; {suggest(name, known)}")

    def argument_for(self, run: Run) -> str:
        """What names it in a command that is typed here."""
        return run.id if run.dir.parent.resolve() == self.dir.resolve() else shlex.quote(str(run.dir))

    def _places(self, name: str) -> list[Path]:
        """An id comes before a folder of that name in the working directory."""
        typed = Path(os.path.expanduser(name))
        return [typed] if "/" in name or name in (".", "..") else [self.dir / name, typed]

    def propose(self, experiment: str, *, sweep: bool = False) -> Path:
        """The folder that `create` would make now."""
        return next(folder for folder in self._candidates(experiment, sweep) if not folder.exists())

    def create(self, experiment: str, *, sweep: bool = False) -> Path:
        while True:
            folder = self.propose(experiment, sweep=sweep)
            try:
                folder.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"cannot make {folder.parent}: {error.strerror}; set TP_RUNS_DIR elsewhere") from None
            with suppress(FileExistsError):  # another submission took the name in the same instant
                folder.mkdir()
                return folder

    def _candidates(self, experiment: str, sweep: bool) -> Iterator[Path]:
        stamp = time.strftime("%y%m%d-%H%M%S")
        stem = self.dir / SWEEPS / f"{experiment}-sweep-{stamp}" if sweep else self.dir / f"{experiment}-{stamp}"
        yield stem
        yield from (stem.with_name(f"{stem.name}.{number}") for number in count(2))


def _names(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _created(run: Run) -> float:
    """Zero for a damaged run."""
    try:
        return run.record.created
    except (InputError, OSError):
        return 0
