"""What the end of an attempt means: done, failed, stopped, or to be requeued."""

from dataclasses import dataclass

from tp.cluster.slurm import Allocation
from tp.runs.log import last_words, logged_state
from tp.runs.records import Failure, Outcome
from tp.runs.run import AttemptFolder, Run, is_echo
from tp.runs.status import STOPPED

_ENDED_BY = {"NODE_FAIL": "a node failed", "PREEMPTED": "pre-empted", "CANCELLED": "cancelled"}


@dataclass(frozen=True, kw_only=True)
class Ending:
    code: int
    """The worst exit status among the ranks."""
    killed: bool
    """The supervisor did not wait for them."""
    terminated: bool
    """The supervisor itself was told to end."""
    allocation: Allocation | None
    """None outside Slurm, and where Slurm does not answer."""
    death: str | None = None
    """The first of its processes that was killed, and by what."""

    @property
    def preempted(self) -> bool:
        return self.allocation is not None and self.allocation.preempted

    @property
    def timed_out(self) -> bool:
        return self.allocation is not None and self.allocation.timed_out

    @property
    def from_outside(self) -> bool:
        """The ranks were signalled, so their errors say nothing about the run."""
        return self.terminated or (self.allocation is not None and self.allocation.state != "RUNNING")


def outcome_of(run: Run, folder: AttemptFolder, ending: Ending) -> tuple[Outcome, str]:
    failure = folder.first_failure()
    if ending.code == 0 and not (failure or ending.killed or folder.has("interrupted")):
        return "completed", ""
    error = None if ending.from_outside else _cause(failure, ending)
    if run.stop_request.exists():
        return "stopped", f"{STOPPED}, and then {error}" if error else STOPPED
    if ending.from_outside and not ending.timed_out:
        # It may be the user's scancel, so it is requeued from here only where Slurm has logged another cause.
        if run.launch.local:
            return "stopped", "interrupted"
        state = logged_state(run)
        if state == "PREEMPTED" and ending.allocation and not ending.allocation.requeueable:
            return "requeued", "requeued after pre-emption"  # Slurm will not do that for this job
        if state == "TIMEOUT" and ending.allocation is None:
            return "requeued", "requeued at its time limit"
        return "terminated", _ENDED_BY.get(state or "", "ended by Slurm")
    if error and not ending.preempted:
        return "failed", error
    if folder.has("pruned"):
        return "pruned", f"stopped early at step {run.progress().step}, behind the rest of its sweep"
    if not (ending.timed_out or ending.preempted or ending.killed or folder.has("halt")):
        return "failed", f"the ranks ended with status {ending.code}: {last_words(run)}"
    left = ending.allocation.left if ending.allocation else None
    late = ending.timed_out or folder.has("late") or (left is not None and left <= run.launch.warning)
    if run.launch.local:
        return "stopped", "its allocation ran out of time" if late else "interrupted"
    if ending.preempted:
        return "requeued", "requeued after pre-emption"
    return "requeued", "requeued at its time limit" if late else "requeued on a signal"


def _cause(failure: Failure | None, ending: Ending) -> str | None:
    if ending.death and (failure is None or is_echo(failure)):
        return ending.death
    return f"rank {failure.rank} on {failure.node}: {failure.message}" if failure else None
