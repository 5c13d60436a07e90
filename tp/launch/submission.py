"""What every command that starts a job has in common. Preparing a submission creates nothing; starting it does."""

import errno
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tp.errors import JobError
from tp.launch.dispatch import Dispatch, submitted
from tp.runs.run import Run


@dataclass(frozen=True)
class Started:
    runs: Sequence[Run]
    sweep: str | None = None
    notices: Sequence[str] = ()
    expected: str | None = None
    """When Slurm expects to start it."""
    then: Sequence[Run] = ()
    """Exports and evaluations, which wait for those runs."""


@dataclass(frozen=True, kw_only=True)
class Submission(ABC):
    dispatch: Dispatch
    script: str
    """As it would be submitted now."""
    warnings: Sequence[str] = ()
    variants: Sequence[Mapping[str, str]] = ()
    """A sweep's."""
    later: Sequence[str] = ()
    """The names of the jobs that would be queued behind each run."""

    @abstractmethod
    def start(self, *, attached: bool) -> Started:
        """An ``attached`` local run stops when this process dies."""


@contextmanager
def unless_submitted(runs: Sequence[Run], home: Path) -> Iterator[None]:
    """A submission that fails leaves nothing behind, unless a part of it is in the queue."""
    try:
        yield
    except BaseException as error:
        if not any((run.dir / "run.json").exists() and submitted(run) for run in runs):
            for folder in (*(run.dir for run in runs), home):
                shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise JobError(f"{home.parent} is full; run `tp job clean`, or set TP_RUNS_DIR elsewhere") from None
        raise
