"""What `tp job clean` deletes. A run that is waiting or running is never among it."""

import os
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from tp.errors import InputError
from tp.runs.checkpoints import Checkpoints
from tp.runs.run import Run
from tp.runs.status import statuses
from tp.runs.store import RunStore


@dataclass(frozen=True)
class Deletable:
    path: Path
    what: str
    bytes: int
    run: Run | None = None


def find_deletable(
    store: RunStore, named: Sequence[Run] | None, states: Collection[str], *, only_checkpoints: bool = False
) -> list[Deletable]:
    runs = store.runs() if named is None else named
    if outside := [run.dir for run in runs if Path(os.path.abspath(run.dir)).parent.resolve() != store.dir.resolve()]:
        raise InputError(f"{outside[0]} is not in {store.dir}, so nothing was deleted; check the path")
    found = dict(zip(runs, statuses(runs), strict=True))
    if named and not states:
        _refuse_active(named)
    chosen = [run for run in runs if not found[run].active and (not states or found[run].state in states)]
    if named is None:  # a folder that cannot be read may be another program's, so it goes only by name
        chosen = [run for run in chosen if not found[run].damaged]
    if only_checkpoints:
        return [_measure(path, "checkpoint", run) for run in chosen for path in _spare_checkpoints(run)]
    if named is None and not states:
        chosen = [run for run in chosen if found[run].resumable and not any(run.dir.glob("checkpoints/step_*"))]
    doomed = {run.id for run in chosen}
    sweeps = [sweep for sweep in store.sweeps() if (sweep.dir / "sweep.json").exists()]
    emptied = [sweep for sweep in sweeps if (left := {run.id for run in sweep.runs()}) and left <= doomed]
    return [
        *(_measure(run.dir, f"{found[run].state} run", run) for run in chosen),
        *(_measure(sweep.dir, "sweep") for sweep in emptied),
    ]


def delete(deletable: Sequence[Deletable]) -> None:
    _refuse_active([Run(item.run.dir) for item in deletable if item.run])  # one may have been resumed while we asked
    for item in deletable:
        if item.path.is_symlink() or not item.path.is_dir():
            item.path.unlink()
        else:
            # Hidden first, so that a deletion which is cut short leaves nothing that looks whole.
            shutil.rmtree(item.path.rename(item.path.with_name(f".deleted-{item.path.name}")))


def _refuse_active(runs: Sequence[Run]) -> None:
    for run, found in zip(runs, statuses(runs), strict=True):
        if found.active:
            raise InputError(f"{run.id} is {found.state}, so nothing was deleted; first run `tp job stop {run.id}`")


def _spare_checkpoints(run: Run) -> list[Path]:
    """All but the latest and the best, with whatever a killed save left."""
    checkpoints = Checkpoints(run.dir)
    keep = {checkpoints.find(which).path.name for which in ("latest", "best")} if checkpoints.latest() else set()
    return sorted(path for path in (run.dir / "checkpoints").glob("*") if path.name not in keep)


def _measure(path: Path, what: str, run: Run | None = None) -> Deletable:
    files = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    return Deletable(path, what, sum(os.lstat(file).st_size for file in files), run)
