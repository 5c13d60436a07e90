"""Puts a run back in the queue: as the same job or, where the site forbids that, as a new one."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass

from tp.cluster import dependents, slurm
from tp.cluster.patience import Patience, patiently
from tp.cluster.slurm import Allocation, JobId, SlurmBusy, SlurmError
from tp.errors import InputError, JobError
from tp.runs.log import logged_state, say
from tp.runs.lookup import note_launch
from tp.runs.records import Launch, SweepRecord, Unconfirmed
from tp.runs.run import Run

_FORBIDDEN = re.compile("presently disabled|permission denied", re.IGNORECASE)


def own_job() -> str:
    """One element of an array has the array's id as its own, and requeueing that id would requeue them all."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
    return os.environ["SLURM_JOB_ID"]


def own_cluster(launch: Launch) -> str | None:
    """None where the job was sent to no named cluster."""
    if launch.unconfirmed and launch.unconfirmed.clusters:
        return os.environ.get("SLURM_CLUSTER_NAME")
    return launch.cluster


@dataclass(frozen=True)
class Requeue:
    run: Run
    job: str
    patience: Patience

    def go(self) -> str | None:
        """The id of the new job, if it took one."""
        try:
            if patiently(self._same_job, self.patience):
                return None
            return self._new_job()
        except (InputError, JobError) as error:
            raise JobError(f"Slurm would not requeue it ({error}); go on with `tp job resume`") from None

    def _same_job(self) -> bool:
        """False where the run needs a new job. Each try looks first, since an earlier one may have got through."""
        allocation = self._allocation()
        if allocation and not self._is_wanted(allocation):
            return True
        if allocation and not allocation.requeueable:
            return False
        timed_out = allocation is not None and allocation.timed_out
        try:
            # With Incomplete, Slurm leaves a job alone that the user has cancelled in the meantime.
            slurm.call("scontrol", "requeue", *([] if timed_out else ["Incomplete"]), self.job)
        except SlurmBusy:
            raise
        except SlurmError as error:
            allocation = self._allocation()
            if allocation and not self._is_wanted(allocation):
                return True
            if _FORBIDDEN.search(str(error)):
                return False
            if allocation and allocation.state != "RUNNING":
                return True  # Slurm has requeued it
            raise
        # It also leaves one alone whose time ran out while the request waited.
        if not timed_out and (allocation := self._allocation()) and allocation.timed_out:
            return self._same_job()
        return True

    def _is_wanted(self, allocation: Allocation) -> bool:
        """Not once Slurm has requeued the job, or the user has cancelled it."""
        if allocation.state in ("RUNNING", "SUSPENDED"):
            return True
        if allocation.state == "PENDING":
            return False
        return allocation.timed_out or (not allocation.requeueable and logged_state(self.run) == "PREEMPTED")

    def _allocation(self) -> Allocation | None:
        try:
            return slurm.allocation(self.job)
        except SlurmBusy:
            raise
        except SlurmError:
            return None

    def _new_job(self) -> str | None:
        from tp.cluster.sbatch import NoAnswer, sbatch  # submitit is slow to import

        script = (self.run.dir / "job.sbatch").read_text(encoding="utf-8", errors="surrogateescape")
        element = self.job.partition("_")[2]
        index = int(element) if element else None
        try:
            # The profile's setup may have changed the directory, and will run again.
            answer = sbatch(script, self._options(index), self.patience, os.environ.get("SLURM_SUBMIT_DIR"))
        except NoAnswer as error:
            unconfirmed = Unconfirmed(mark=error.mark, clusters=error.clusters, index=index)
            note_launch(self.run, job=None, unconfirmed=unconfirmed)
            say(f"{error}; jobs that wait for this run will be cancelled, so submit them again")
            return None
        queued = JobId.parse(answer)
        new = queued.element(index)
        note_launch(self.run, job=new, cluster=queued.cluster, unconfirmed=None)
        # `tp job stop` asks first and reads the job's id next, so either it sees the new job or this sees its request.
        if self.run.stop_request.name in os.listdir(self.run.dir) or logged_state(self.run) == "CANCELLED":
            with suppress(SlurmError):
                slurm.cancel([new])
            return new
        try:
            patiently(lambda: dependents.redirect(self.run.launch.user, self.job, new), self.patience)
        except SlurmError as error:
            say(f"not all jobs that wait for this run could be made to wait for job {new}; submit them again: {error}")
        return new

    def _options(self, index: int | None) -> list[str]:
        """They beat the script's own lines, whose dependency and start time have been met."""
        options = ["--begin=now", *slurm.on(own_cluster(self.run.launch))]
        if index is None:
            return [*options, f"--dependency=afterany:{self.job}"]
        options.append(f"--array={index}")
        sweep = SweepRecord.read(self.run.home / "sweep.json")
        if not (sweep and sweep.max_parallel):
            return [*options, f"--dependency=afterany:{self.job}"]
        # --max-parallel holds only within an array. So new jobs wait for the array, and then take turns under that many
        # names: of the singletons of one name, one runs at a time.
        array = self.job.partition("_")[0]
        name = f"{self.run.record.sweep}.{index % sweep.max_parallel}"
        return [*options, f"--dependency=afterany:{array},singleton", f"--job-name={name}"]
