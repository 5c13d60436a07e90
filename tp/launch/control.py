"""Stopping runs."""

import time
from collections.abc import Sequence

from tp.cluster import slurm
from tp.runs.run import Run
from tp.runs.status import Status, current_attempt, statuses


def stop(runs: Sequence[Run], *, now: bool = False) -> list[Run]:
    """A running job sees the request, saves and ends; one that waits is cancelled. Gives those that were active."""
    active = [run for run, found in zip(runs, statuses(runs), strict=True) if found.active]
    for run in active:
        run.stop_request.touch()  # first, so that a job which starts or requeues meanwhile ends by itself
    cancel = []
    for run in active:
        attempt = current_attempt(run)
        started = attempt is not None and attempt.outcome is None
        if now and started and (folder := run.attempt(len(run.history().attempts) - 1)).dir.exists():
            folder.raise_flag("abort")
        if run.launch.job and (now or not started):
            cancel.append(run.launch.job)
    if waiting := [run for run in active if run.launch.job and run.launch.job not in cancel]:
        # Slurm may have requeued a job behind the back of its supervisor, as after a node's failure.
        jobs = slurm.queued({run.launch.user for run in waiting})
        ids = (run.launch.job or "" for run in waiting)
        cancel += [job for job in ids if job in jobs and jobs[job].state != "RUNNING" and not jobs[job].over]
    if cancel:
        slurm.call("scancel", "--quiet", *cancel)
    return active


def await_ends(runs: Sequence[Run], seconds: float) -> list[Status]:
    """Their statuses, once all have ended or the time is up."""
    deadline = time.monotonic() + seconds
    pause = 0.2
    while any(found.active for found in statuses(runs)) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 1.5, 3)
    return statuses(runs)
