"""A run's checkpoints, as folders. One is written under a hidden name and renamed, so a visible one is complete.

``checkpoints/step_N/checkpoint.json`` is the `Checkpoint` record, and ``tensors/`` beside it belongs to the trainer.
"""

import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from tp.errors import InputError, suggest
from tp.runs.checkpoint import Checkpoint, Damaged, in_words
from tp.runs.digests import Digest, files_under, read_digest
from tp.runs.holds import holders
from tp.runs.log import say

__all__ = ["Checkpoint", "Checkpoints"]
ROLLOUTS = "rollouts-"
"""Begins the name of each folder in a checkpoint that holds responses in flight."""


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"

    def paths(self) -> list[Path]:
        """Oldest first."""
        numbered = [path for path in self.folder.glob("step_*") if path.name.removeprefix("step_").isdecimal()]
        return sorted(numbered, key=step_of)

    def all(self) -> list[Checkpoint]:
        """It raises `Damaged` where a record cannot be read."""
        found = []
        for path in self.paths():
            try:
                found.append(read_checkpoint(path))
            except Damaged:
                if path.exists():  # or else a running job has just pruned it
                    raise
        return found

    def readable(self) -> list[Checkpoint]:
        found = []
        for path in self.paths():
            with suppress(Damaged):
                found.append(read_checkpoint(path))
        return found

    def latest(self) -> Checkpoint | None:
        """Of those whose record can be read."""
        return next(reversed(self.readable()), None)

    def find(self, which: str) -> Checkpoint:
        """``which`` is a step, ``latest``, or ``best`` by the metric that the run ranks checkpoints by."""
        run = self.folder.parent.name
        paths = {str(step_of(path)): path for path in self.paths()}
        if not paths:
            raise InputError(f"{run} has no checkpoint; wait for its first, or check checkpointing.enabled")
        if which == "best":
            return _ranked(self.all())[0]
        if which != "latest" and which not in paths:
            raise InputError(f"{run} has no checkpoint of step {which}; choose from {', '.join(paths)}, best, latest")
        return read_checkpoint(paths.get(which) or [*paths.values()][-1])

    def look_back(self, faults_of: Callable[[Checkpoint], list[str]]) -> tuple[Checkpoint | None, dict[Path, str]]:
        """The newest checkpoint without a fault, and what is wrong with each after it."""
        damaged: dict[Path, str] = {}
        for path in reversed(self.paths()):
            try:
                checkpoint = read_checkpoint(path)
                faults = faults_of(checkpoint)
            except Damaged as error:
                faults = [error.fault]
            if not faults:
                return checkpoint, damaged
            damaged[path] = in_words(faults)
        if damaged:
            fix = f"restore one from a backup, or move {self.folder} away to start from the beginning"
            raise InputError(f"no checkpoint is sound: {next(iter(damaged.values()))}; {fix}")
        return None, {}

    def newest_sound(self, faults_of: Callable[[Checkpoint], list[str]] = Checkpoint.faults) -> Checkpoint | None:
        """What a job goes on from. It sets the damaged ones after that aside, and says so. One rank calls it."""
        sound, damaged = self.look_back(faults_of)
        if sound:
            for path, fault in damaged.items():
                aside = self._set_aside(path).name
                say(f"warning: {fault}, so the run goes back to step {sound.step}; that folder is now {aside}")
        return sound

    def _set_aside(self, path: Path) -> Path:
        names = (f"damaged-{path.name}" + (f".{number}" if number > 1 else "") for number in count(1))
        return path.rename(next(target for name in names if not (target := self.folder / name).exists()))

    def damaged(self) -> list[Path]:
        """Those that were set aside."""
        return sorted(self.folder.glob("damaged-*"))

    def path(self, step: int) -> Path:
        return self.folder / f"step_{step}"

    def draft(self, step: int) -> Path:
        return self.folder / f".step_{step}"

    def clear_drafts(self) -> None:
        for path in self.folder.glob(".step_*"):
            shutil.rmtree(path, ignore_errors=True)

    def publish(
        self,
        step: int,
        metrics: Mapping[str, float],
        state: Mapping[str, Any],
        written: Mapping[str, Digest] | None = None,
    ) -> None:
        """Completes the draft of this step. It reads the files that have no digest in ``written``."""
        draft = self.draft(step)
        written = written or {}
        others = {name: read_digest(draft / name) for name in files_under(draft) if name not in written}
        Checkpoint(step, draft, metrics, state, {**written, **others}).write()
        draft.rename(self.path(step))
        _check_ranking(metrics, state)

    def add_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """For a checkpoint that was written before its step's validation."""
        checkpoint = Checkpoint.read(self.path(step))
        checkpoint = replace(checkpoint, metrics={**checkpoint.metrics, **metrics})
        checkpoint.write()
        _check_ranking(checkpoint.metrics, checkpoint.state)

    def replace_data(self, step: int, data: Mapping[str, Any]) -> None:
        """``data`` is where the run's data stands now. Its new files are in the folder, under `ROLLOUTS`."""
        checkpoint = Checkpoint.read(self.path(step))
        names = [name for name in files_under(checkpoint.path) if name.startswith(ROLLOUTS)]
        added = {name: read_digest(checkpoint.path / name) for name in names if name not in checkpoint.files}
        replace(checkpoint, state={**checkpoint.state, "data": data}, files={**checkpoint.files, **added}).write()

    def spare(self, keep: int) -> list[Checkpoint]:
        """All but the latest, the best ``keep``, the best before each change of inputs, and the held ones."""
        checkpoints = self.readable()
        if not checkpoints:
            return []
        kept = [checkpoints[-1]]
        for series in {_series(one) for one in checkpoints}:
            ranked = _ranked([one for one in checkpoints if _series(one) == series])
            kept += ranked[: keep if series == _series(checkpoints[-1]) else 1]
        return [one for one in checkpoints if one not in kept and not holders(self.folder.parent, one.step)]

    def prune(self, keep: int) -> None:
        """The caller knows the latest to be sound."""
        for checkpoint in self.spare(keep):
            hidden = checkpoint.path.rename(self.draft(checkpoint.step))
            # A holder writes its hold and then looks for the checkpoint. So one of the two sees the other.
            if holders(self.folder.parent, checkpoint.step):
                hidden.rename(checkpoint.path)
        self.clear_drafts()


def read_checkpoint(path: Path) -> Checkpoint:
    """One that lies under another step's name, as after a wrong restore, counts as damaged."""
    checkpoint = Checkpoint.read(path)
    if path.name.startswith("step_") and step_of(path) != checkpoint.step:
        raise Damaged(f"{path} holds the checkpoint of step {checkpoint.step}")
    return checkpoint


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step_"))


def _series(checkpoint: Checkpoint) -> int:
    """How often the run's inputs had been changed. Only the metrics of one series can be compared."""
    return int(checkpoint.state.get("ranking", {}).get("series", 0))


def _check_ranking(metrics: Mapping[str, float], state: Mapping[str, Any]) -> None:
    """Only a step that validated has all of a method's metrics, so only there is a missing one a mistake."""
    metric = state.get("ranking", {}).get("metric")
    if metric and metric not in metrics and any(name.startswith("val/") for name in metrics):
        problem = f"checkpointing.metric_name: no metric is named {metric}, so checkpoints are ranked by step"
        print(f"warning: {problem}; {suggest(metric, metrics)}", flush=True)


def _ranked(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """The best first. Those without the metric come last, and of two equals the later wins."""
    ranking = checkpoints[-1].state.get("ranking", {})
    sign = 1 if ranking.get("higher_is_better") else -1

    def merit(checkpoint: Checkpoint) -> tuple[int, bool, float, int]:
        value = checkpoint.metrics.get(ranking.get("metric"))
        return _series(checkpoint), value is not None, sign * (value or 0), checkpoint.step

    return sorted(checkpoints, key=merit, reverse=True)
