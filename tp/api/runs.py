"""`tp.open_run`: a run's records, as plain values."""

import os
from pathlib import Path
from typing import Any

from tp.lab.lab import Lab
from tp.runs.metrics import read_alerts, read_metrics, read_samples, sample_steps
from tp.runs.run import Run
from tp.runs.sample_search import with_prompt_id
from tp.runs.status import status
from tp.runs.store import RunStore


class OpenedRun:
    """Each attribute is read when it is asked for, so it follows a run that is still going."""

    def __init__(self, folder: Path) -> None:
        self.dir = folder
        self.id = folder.name

    def __repr__(self) -> str:
        return f"tp.open_run({str(self.dir)!r})"

    @property
    def state(self) -> str:
        """``pending``, ``running``, ``completed``, ``failed`` or ``stopped``."""
        return status(Run(self.dir)).state

    @property
    def config(self) -> dict[str, Any]:
        """Every setting, nested as in config.yaml."""
        return Run(self.dir).config().values

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A row for each step. A value that was not finite is None."""
        return read_metrics(self.dir)

    @property
    def samples(self) -> list[dict[str, Any]]:
        """A row for each response that was kept, in the order of the steps."""
        return [row for step in sample_steps(self.dir) for row in self.samples_at(step)]

    def samples_at(self, step: int) -> list[dict[str, Any]]:
        return [with_prompt_id(row) for row in read_samples(self.dir, step)]

    @property
    def warnings(self) -> list[str]:
        """The signs that it is going wrong."""
        run = Run(self.dir)
        name = RunStore(Lab.around().runs).argument_for(run)
        return [alert.in_words(name) for alert in read_alerts(run)]


def open_run(run: str | os.PathLike[str]) -> OpenedRun:
    """By its folder or, in a lab, as `tp job` names it. It raises `InputError` where there is no such run."""
    name = os.fspath(run)
    return OpenedRun(RunStore(Lab.of_runs(name).runs).find(name).dir)
