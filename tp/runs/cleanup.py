"""What `tp job clean` deletes. A run that is waiting or running is never among it."""

import os
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tp.errors import InputError
from tp.runs.checkpoints import Checkpoint, Checkpoints, step_of
from tp.runs.holds import holders
from tp.runs.init_from import initial_weights
from tp.runs.run import Run
from tp.runs.status import statuses
from tp.runs.store import RunStore


@dataclass(frozen=True)
class Deletable:
    path: Path
    what: str
    bytes: int
    run: Run | None = None


@dataclass
class Cleanup:
    deletable: list[Deletable] = field(default_factory=list)
    spared: list[str] = field(default_factory=list)
    """Why each thing stays that the user may expect to go."""


def find_deletable(
    store: RunStore, named: Sequence[Run] | None, states: Collection[str], *, only_checkpoints: bool = False
) -> Cleanup:
    runs = store.runs() if named is None else named
    if outside := [run.dir for run in runs if Path(os.path.abspath(run.dir)).parent.resolve() != store.dir.resolve()]:
        raise InputError(f"{outside[0]} is not in {store.dir}, so nothing was deleted; check the path")
    found = dict(zip(runs, statuses(runs), strict=True))
    if named and not states:
        _refuse_active(named)
    chosen = [run for run in runs if not found[run].active and (not states or found[run].state in states)]
    cleanup = Cleanup()
    if named is None:  # a folder that cannot be read may be another program's, so it goes only by name
        cleanup.spared += [f"{run.id} stays as it is: {found[run].reason}" for run in chosen if found[run].damaged]
        chosen = [run for run in chosen if not found[run].damaged]
    if only_checkpoints:
        return _spare_checkpoints(chosen, cleanup)
    if named is None and not states:
        chosen = [run for run in chosen if found[run].resumable and not any(run.dir.glob("checkpoints/[!.]*"))]
    for run in chosen:
        is_only_copy = not found[run].damaged and _has_only_copy(run, chosen)
        if needing := holders(run.dir):
            cleanup.spared.append(f"{run.id} stays, since {needing[0]} needs it")
        elif is_only_copy and named is None:
            cleanup.spared.append(
                f"{run.id} stays, with the only copy of its --init-from weights; name it to delete it"
            )
        else:
            what = f"{found[run].state} run" + (", with the only copy of its initial weights" if is_only_copy else "")
            cleanup.deletable.append(_measure(run.dir, what, run))
    doomed = {item.path.name for item in cleanup.deletable}
    for sweep in store.sweeps():
        with suppress(InputError):  # a damaged one stays
            if (left := {run.id for run in sweep.runs()}) and left <= doomed:
                cleanup.deletable.append(_measure(sweep.dir, "sweep"))
    return cleanup


def _has_only_copy(run: Run, going: Sequence[Run]) -> bool:
    origin, weights = run.record.init_from, initial_weights(run)
    if origin is None or weights is None or not weights.exists():
        return False
    with suppress(InputError):
        copy = Checkpoint.read(weights)
        original = Checkpoints(Path(origin.dir)).find(str(copy.step))
        was_rewritten = original != replace(copy, path=original.path)
        return was_rewritten or Run(Path(origin.dir)) in going
    return True


def delete(deletable: Sequence[Deletable]) -> None:
    _refuse_active([Run(item.run.dir) for item in deletable if item.run])  # one may have been resumed while we asked
    for item in deletable:
        if needing := _holders_of(item):
            raise InputError(f"{needing[0]} needs {item.path} by now, so nothing was deleted; run this again")
    for item in deletable:
        if item.path.is_symlink() or not item.path.is_dir():
            item.path.unlink()
        else:
            # Hidden first, so that a deletion which is cut short leaves nothing that looks whole.
            shutil.rmtree(item.path.rename(item.path.with_name(f".deleted-{item.path.name}")))


def _holders_of(item: Deletable) -> list[str]:
    """Only a whole run or a finished checkpoint can be held."""
    if item.run is None:
        return []
    if item.path == item.run.dir:
        return holders(item.run.dir)
    return holders(item.run.dir, step_of(item.path)) if item.path.name.startswith("step_") else []


def _refuse_active(runs: Sequence[Run]) -> None:
    for run, found in zip(runs, statuses(runs), strict=True):
        if found.active:
            raise InputError(f"{run.id} is {found.state}, so nothing was deleted; first run `tp job stop {run.id}`")


def _spare_checkpoints(runs: Sequence[Run], cleanup: Cleanup) -> Cleanup:
    """All but the latest and the best, with whatever a killed save left. Those two are read first."""
    for run in runs:
        checkpoints = Checkpoints(run.dir)
        try:
            kept = [checkpoints.find(which) for which in ("latest", "best")] if checkpoints.paths() else []
            leftovers = [*checkpoints.folder.glob(".*step_*"), *checkpoints.damaged()]
            spare = [*(one.path for one in checkpoints.spare(1)), *sorted(leftovers)]
            for checkpoint in {one.step: one for one in kept}.values() if spare else ():
                checkpoint.require_sound()
        except InputError as error:
            cleanup.spared.append(f"{run.id} keeps all its checkpoints: {error}")
            continue
        cleanup.deletable += [_measure(path, "checkpoint", run) for path in spare]
    return cleanup


def _measure(path: Path, what: str, run: Run | None = None) -> Deletable:
    return Deletable(path, what, bytes_under(path), run)


def bytes_under(path: Path) -> int:
    total = 0
    for folder, _, names in os.walk(path):
        for name in names:
            with suppress(FileNotFoundError):  # a running job has pruned it
                total += os.lstat(os.path.join(folder, name)).st_size
    return total
