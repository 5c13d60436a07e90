"""What state a run is in, and why, from its own records and from Slurm."""

import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tp.cluster.slurm import SlurmJob
from tp.errors import InputError
from tp.runs.log import last_words, logged_state
from tp.runs.lookup import Sighting, look_up
from tp.runs.records import Attempt, Launch
from tp.runs.run import Run

State = Literal["pending", "running", "completed", "failed", "stopped"]

STOPPED = "stopped with `tp job stop`"

_FINAL: dict[str | None, State] = {
    "completed": "completed",
    "failed": "failed",
    "stopped": "stopped",
    "pruned": "stopped",
}

_WAITING = {
    "None": "waiting for the scheduler",
    "Priority": "waiting behind jobs of higher priority",
    "Resources": "next in line, waiting for nodes to come free",
    "Dependency": "waiting for the job that it follows",
    "DependencyNeverSatisfied": "it will never start, since the job that it follows did not complete",
    "BeginTime": "waiting for its start time; Slurm holds a requeued job for a while",
    "JobArrayTaskLimit": "waiting its turn in the sweep (--max-parallel)",
    "JobHeld": "held; `scontrol release` lets it go",
    "PartitionTimeLimit": "it asks for more time than the partition allows; stop it and resume with a shorter --time",
    "PartitionNodeLimit": "it asks for more nodes than the partition allows; stop it and resume with another profile",
    "PartitionConfig": "the partition has no nodes like those asked for; stop it and resume with another profile",
    "PartitionDown": "the partition is down",
    "ReqNodeNotAvail": "the nodes that it needs are down or reserved, often for maintenance; a shorter --time may fit",
    "Nodes required": "the nodes that it needs are down, drained or kept for other partitions",
    "Reservation": "waiting for its reservation",
    "QOS": "waiting under a limit of its QOS",
    "Assoc": "waiting under a limit of your account",
}

_ENDINGS = {
    "TIMEOUT": "it reached its time limit and could not requeue itself",
    "OUT_OF_MEMORY": "it ran out of main memory; raise memory_per_device in the profile",
    "NODE_FAIL": "a node failed under it",
    "BOOT_FAIL": "a node did not boot",
    "PREEMPTED": "it was pre-empted, and Slurm did not requeue it",
    "DEADLINE": "it could not start before its deadline",
}


@dataclass(frozen=True)
class Status:
    state: State
    reason: str = ""
    damaged: bool = False
    """The records cannot be read, so `Run.record` may raise."""
    pruned: bool = False

    @property
    def active(self) -> bool:
        return self.state in ("pending", "running")

    @property
    def resumable(self) -> bool:
        return self.state in ("failed", "stopped") and not self.damaged


def status(run: Run) -> Status:
    return statuses([run])[0]


def statuses(runs: Sequence[Run]) -> list[Status]:
    """Asks Slurm about all runs together, and not at all where every run has recorded its end."""
    known = [recorded(run) for run in runs]
    open_runs = [run for run, found in zip(runs, known, strict=True) if found is None]
    sightings = dict(zip(open_runs, look_up([run.launch for run in open_runs]), strict=True))
    # The records are read again, since a job may have ended while we asked.
    return [found or recorded(run) or _sighted(run, sightings[run]) for run, found in zip(runs, known, strict=True)]


def current_attempt(run: Run) -> Attempt | None:
    attempts = run.history().attempts
    return attempts[-1] if attempts and attempts[-1].launch == len(run.record.launches) - 1 else None


def recorded(run: Run) -> Status | None:
    """None where the records name no end, so that only Slurm can tell."""
    try:
        if not run.record.launches:
            return Status("failed", f"{run.dir}/run.json names no job", damaged=True)
        attempt = current_attempt(run)
    except (InputError, OSError) as error:
        return Status("failed", str(error), damaged=True)
    if attempt and attempt.outcome in _FINAL:
        return Status(_FINAL[attempt.outcome], attempt.reason, pruned=attempt.outcome == "pruned")
    return None


def _sighted(run: Run, sighting: Sighting) -> Status:
    if run.launch.pid:
        return _observed(run, _ask_machine(run.launch), "")
    if (sighting.job is None or sighting.job.over) and (later := _handed_over(run)):
        return status(later)
    return _observed(run, sighting.job, str(sighting.error or ""))


def _handed_over(run: Run) -> Run | None:
    """The run as it is now, if a new job has taken the place of the one that was asked about."""
    now = Run(run.dir)
    try:
        same_launch = len(now.record.launches) == len(run.record.launches)
    except (InputError, OSError):
        return None
    return now if same_launch and now.launch != run.launch else None


def _ask_machine(launch: Launch) -> SlurmJob:
    """A local run, in Slurm's terms."""
    import psutil

    if launch.host != socket.gethostname():
        return SlurmJob("RUNNING", f"as far as its records tell; ask on {launch.host}")
    try:
        process = psutil.Process(launch.pid)
        # Process ids are reused. The slack covers the coarse clock of a process's start.
        alive = process.status() != psutil.STATUS_ZOMBIE and process.create_time() < launch.time + 30
    except psutil.Error:
        alive = False
    return SlurmJob("RUNNING" if alive else "FAILED")


def _observed(run: Run, job: SlurmJob | None, trouble: str) -> Status:
    attempt = current_attempt(run)
    stopping = run.stop_request.exists()
    started = attempt is not None and attempt.outcome is None
    if job is None and trouble:
        return Status("running" if started else "pending", f"as far as its records tell, since {trouble}")
    if job is None and not run.launch.job and not run.launch.unconfirmed:
        return _unsubmitted(run, stopping)
    if job is None and not run.launch.job and not started and not stopping:
        return Status("stopped", "sbatch got no answer, and Slurm has no such job; go on with `tp job resume`")
    if job is None or job.over:
        return Status("stopped", STOPPED) if stopping else _ended(run, attempt, job)
    if stopping:
        return Status("running", "stopping")
    if job.state == "RUNNING" and (started or attempt is None):
        return Status("running", job.reason if run.launch.pid else "" if started else "starting")
    if job.state in ("SUSPENDED", "STOPPED"):
        return Status("pending", "suspended by Slurm, with its memory kept")
    before = f"{attempt.reason}; " if attempt and attempt.outcome == "requeued" else ""
    if job.state in ("RUNNING", "COMPLETING", "CONFIGURING"):
        return Status("pending" if before else "running", f"{before}Slurm is preparing or clearing its nodes")
    return Status("pending", (before or ("restarting; " if attempt else "")) + _waiting(job))


def _unsubmitted(run: Run, stopping: bool) -> Status:
    if stopping or time.time() > run.launch.time + 300:
        return Status("stopped", "the command that was submitting it was interrupted")
    return Status("pending", "being submitted")


def _waiting(job: SlurmJob) -> str:
    words = _WAITING.get(job.reason)
    if words is None:
        like = next((text for start, text in _WAITING.items() if job.reason.startswith(start)), "waiting")
        words = f"{like} ({job.reason})"
    return f"{words}; Slurm expects it to start at {job.start.replace('T', ' ')}" if job.start else words


def _ended(run: Run, attempt: Attempt | None, job: SlurmJob | None) -> Status:
    """The job is gone, and the supervisor has not said why."""
    if job is None and attempt and attempt.outcome != "requeued" and (state := logged_state(run)):
        job = SlurmJob(state)
    if job and job.state == "CANCELLED":
        never = job.reason.startswith("Dependency")
        return Status(
            "stopped", "cancelled while it waited for the job it follows" if never else "cancelled with scancel"
        )
    if job and job.state in _ENDINGS:
        return Status("failed", _ENDINGS[job.state])
    if attempt and attempt.outcome in ("terminated", "requeued"):
        return Status("stopped", "Slurm ended it, and no longer remembers why")
    if attempt:
        return Status("failed", "it vanished without a word, as when a node fails or the job is killed with SIGKILL")
    if not run.log.exists() and job is None:
        return Status("stopped", "it left the queue without starting; Slurm no longer remembers why")
    if not run.log.exists():
        return Status("failed", f"the node could not write to {run.dir}; set TP_RUNS_DIR to storage that nodes share")
    return Status("failed", f"the job's script failed before tp started: {last_words(run)}")
