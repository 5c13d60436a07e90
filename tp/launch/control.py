"""Stopping runs."""

import time
from collections import defaultdict
from collections.abc import Sequence

from tp.cluster import slurm
from tp.cluster.patience import for_seconds, patiently
from tp.runs.lookup import look_up
from tp.runs.run import Run
from tp.runs.status import Status, current_attempt, statuses

_PATIENCE = 60
"""Seconds for which a busy controller is waited for."""


def stop(runs: Sequence[Run], *, now: bool = False) -> list[Run]:
    """A running job sees the request, saves and ends; one that waits is cancelled. Gives those that were active."""
    active = [run for run, found in zip(runs, statuses(runs), strict=True) if found.active]
    for run in active:
        run.stop_request.touch()  # first, so that a job which starts or requeues meanwhile ends by itself
    for run in active:
        if now and _started(run) and (folder := run.attempt(len(run.history().attempts) - 1)).dir.exists():
            folder.raise_flag("abort")
    # The records are read anew, since a run may have gone on in another job.
    patiently(lambda: _cancel([Run(run.dir) for run in active], now), for_seconds(_PATIENCE))
    return active


def _started(run: Run) -> bool:
    attempt = current_attempt(run)
    return attempt is not None and attempt.outcome is None


def _cancel(runs: Sequence[Run], now: bool) -> None:
    doomed = defaultdict(list)
    errors = []
    for run, sighting in zip(runs, look_up([run.launch for run in runs]), strict=True):
        launch, job = sighting.launch, sighting.job
        # Slurm may have requeued a job behind the back of its supervisor, as after a node's failure.
        waits = job is not None and job.state != "RUNNING" and not job.over
        if launch.job and (now or waits or not _started(run)):
            doomed[launch.cluster].append(launch.job)
        elif sighting.error:
            errors.append(sighting.error)
    for cluster, jobs in doomed.items():
        slurm.cancel(jobs, cluster)
    if errors:
        raise errors[0]


def await_ends(runs: Sequence[Run], seconds: float) -> list[Status]:
    """Their statuses, once all have ended or the time is up."""
    deadline = time.monotonic() + seconds
    pause = 0.2
    while any(found.active for found in statuses(runs)) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 1.5, 3)
    return statuses(runs)
