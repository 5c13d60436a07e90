"""A run's checkpoints, as folders. One is written under a hidden name and renamed, so a visible one is complete.

``checkpoints/step_N/checkpoint.json`` is the `Checkpoint` record, and ``tensors/`` beside it belongs to the trainer.
"""

import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tp.errors import InputError, suggest

FORMAT = 1
_RECORD = "checkpoint.json"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: Path
    metrics: Mapping[str, float] = field(default_factory=dict)
    state: Mapping[str, Any] = field(default_factory=dict)
    """All that is not a tensor, by owner: the trainer's, the data position, and the method's own."""

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        try:
            record = json.loads((path / _RECORD).read_bytes())
            if record["format"] > FORMAT:
                raise InputError(f"{path} was written by a newer tp; upgrade tp to read it")
            return cls(record["step"], path, record["metrics"], record["state"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise InputError(f"{path / _RECORD} is missing or damaged; move {path.name} out of that folder") from None


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"

    def all(self) -> list[Checkpoint]:
        found = []
        for path in self.folder.glob("step_*"):
            try:
                found.append(Checkpoint.read(path))
            except InputError:
                if path.exists():  # or else a running job has just pruned it
                    raise
        return sorted(found, key=lambda checkpoint: checkpoint.step)

    def latest(self) -> Checkpoint | None:
        return next(reversed(self.all()), None)

    def find(self, which: str) -> Checkpoint:
        """``which`` is a step, ``latest``, or ``best`` by the metric that the run ranks checkpoints by."""
        run = self.folder.parent.name
        checkpoints = self.all()
        if not checkpoints:
            raise InputError(f"{run} has no checkpoint; wait for its first, or check checkpointing.enabled")
        if which == "latest":
            return checkpoints[-1]
        if which == "best":
            return _ranked(checkpoints)[0]
        steps = {str(checkpoint.step): checkpoint for checkpoint in checkpoints}
        if which not in steps:
            raise InputError(f"{run} has no checkpoint of step {which}; choose from {', '.join(steps)}, best, latest")
        return steps[which]

    def draft(self, step: int) -> Path:
        return self.folder / f".step_{step}"

    def clear_drafts(self) -> None:
        for path in self.folder.glob(".step_*"):
            shutil.rmtree(path, ignore_errors=True)

    def publish(self, step: int, metrics: Mapping[str, float], state: Mapping[str, Any]) -> None:
        """Completes the draft of this step."""
        draft = self.draft(step)
        _write_record(draft / _RECORD, step, metrics, state)
        draft.rename(self.folder / f"step_{step}")
        _check_ranking(metrics, state)

    def add_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """For a checkpoint that was written before its step's validation."""
        checkpoint = Checkpoint.read(self.folder / f"step_{step}")
        amended = checkpoint.path / f".{_RECORD}"
        metrics = {**checkpoint.metrics, **metrics}
        _write_record(amended, step, metrics, checkpoint.state)
        amended.replace(checkpoint.path / _RECORD)
        _check_ranking(metrics, checkpoint.state)

    def prune(self, keep: int) -> None:
        """Keeps the latest, and the best ``keep``."""
        checkpoints = self.all()
        for checkpoint in _ranked(checkpoints)[keep:]:
            if checkpoint is not checkpoints[-1]:
                checkpoint.path.rename(self.draft(checkpoint.step))
        self.clear_drafts()


def _write_record(path: Path, step: int, metrics: Mapping[str, float], state: Mapping[str, Any]) -> None:
    with path.open("w") as file:
        json.dump({"format": FORMAT, "step": step, "metrics": metrics, "state": state}, file, indent=1)
        file.flush()
        os.fsync(file.fileno())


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

    def merit(checkpoint: Checkpoint) -> tuple[bool, float, int]:
        value = checkpoint.metrics.get(ranking.get("metric"))
        return value is not None, sign * (value or 0), checkpoint.step

    return sorted(checkpoints, key=merit, reverse=True)
