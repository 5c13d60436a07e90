"""What the job's script becomes: ``python -m tp.node.supervisor RUN_DIR COMMAND...``.

It starts the ranks, tells them when to save and stop, records how the attempt ended, and requeues the job.
"""

import math
import os
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tp.cluster import slurm
from tp.cluster.durations import warning_lead
from tp.cluster.slurm import Allocation, SlurmError
from tp.errors import InputError, JobError
from tp.node.logger_process import LoggerProcesses
from tp.node.outcome import Ending, outcome_of
from tp.process.children import Child
from tp.runs.checkpoints import Checkpoints
from tp.runs.init_from import adopt_weights
from tp.runs.log import say
from tp.runs.records import Attempt, History, Outcome
from tp.runs.run import Run
from tp.runs.status import STOPPED

_TICK = 60
"""Slurm may send its warning this much too early."""
_MARGIN = 3
"""Ranks that have not saved this long before the end are killed, so that there is time to requeue."""
_REFRESH = 120
"""How often Slurm is asked whether the time limit has been changed."""
_LINGER = 10
"""How long the other ranks may outlive a failed one."""
_LOGGERS_BRIEF, _LOGGERS_LONG = 20, 100
"""How long loggers may hold up the record of the end or a requeue, and then the job's exit."""


class Supervisor:
    def __init__(self, run: Run, command: Sequence[str]) -> None:
        self._run, self._command = run, command
        self._earlier = run.history().attempts
        self._folder = run.attempt(len(self._earlier))
        self._through_srun = Path(command[0]).name == "srun"
        self._job = None if run.launch.local else _own_job()
        # A local run inside salloc is never requeued, but it ends with that allocation.
        self._timed_job = self._job or (os.environ.get("SLURM_JOB_ID") if self._through_srun else None)
        self._attempt = Attempt(
            launch=len(run.record.launches) - 1,
            started=time.time(),
            nodes=os.environ["SLURM_JOB_NODELIST"] if self._through_srun else socket.gethostname(),
        )
        self._signals: set[int] = set()
        self._halt_at = self._kill_at = self._limit_at = self._refresh_at = math.inf
        self._loggers = LoggerProcesses(run, len(self._earlier))
        for number in (signal.SIGUSR2, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda number, _: self._signals.add(number))

    def main(self) -> int:
        if self._run.launch.job not in (None, self._job):
            say(f"{self._run.id} belongs to job {self._run.launch.job}; go on with it through `tp job resume`")
            return 1
        try:
            outcome, reason = self._try()
        except (InputError, JobError, OSError) as error:
            outcome = "failed"
            reason = str(error)
        self._folder.free_reserve()
        self._await_loggers(outcome, 0 if self._terminated else _LOGGERS_BRIEF)
        self._record(outcome, reason)
        self._await_loggers(outcome, _LOGGERS_BRIEF if self._terminated else _LOGGERS_LONG)
        self._loggers.end()
        say(f"{outcome}: {reason}" if reason else outcome)
        return 0 if outcome == "completed" else 1  # a job that waits on this one starts only after 0

    def _try(self) -> tuple[Outcome, str]:
        self._attempt = self._attempt.but(checkpoint=self._checkpoint())
        self._folder.create()
        self._record()
        restart = f", from step {self._attempt.checkpoint}" if self._attempt.checkpoint is not None else ""
        say(f"attempt {len(self._earlier) + 1} of {self._run.id} starts on {self._attempt.nodes}{restart}")
        if self._run.stop_request.exists():
            return "stopped", STOPPED
        self._check_progress(self._earlier)
        adopt_weights(self._run)
        self._schedule(self._allocation())
        ranks = self._start()
        self._loggers.start()
        try:
            killed = self._watch(ranks)
        finally:
            self._end(ranks)
        code = max(abs(rank.returncode or 0) for rank in ranks)
        ending = Ending(code=code, killed=killed, terminated=self._terminated, allocation=self._allocation())
        outcome, reason = outcome_of(self._run, self._folder, ending)
        if outcome == "requeued":
            self._check_progress([*self._earlier, self._attempt])
            self._record(outcome, reason)  # first, since Slurm ends a job that it requeues
            self._await_loggers(outcome, 0 if self._terminated else _LOGGERS_BRIEF)
            self._requeue(timed_out=ending.timed_out)
        return outcome, reason

    def _await_loggers(self, outcome: Outcome, seconds: float) -> None:
        self._loggers.finish(outcome, min(time.monotonic() + seconds, self._limit_at))

    def _start(self) -> list[Child]:
        launch = self._run.launch
        first, last = slurm.end_addresses(self._attempt.nodes) if launch.nodes > 1 else ("127.0.0.1", "127.0.0.1")
        env = {**os.environ, "TP_ATTEMPT": str(len(self._earlier)), "MASTER_ADDR": first, "TP_LAST_ADDR": last}
        env["TP_RANKS_PER_NODE"] = str(launch.ranks // launch.nodes)
        if self._through_srun:
            return [Child(self._command, env, orphaned=signal.SIGTERM)]
        each = (env | {"TP_LOCAL_RANK": str(rank)} for rank in range(launch.ranks))
        return [Child(self._command, own, orphaned=signal.SIGHUP) for own in each]

    def _watch(self, ranks: Sequence[Child]) -> bool:
        """Returns when the ranks have ended, or with True when they may be waited for no longer."""
        stopping = failing = False
        while running := [rank for rank in ranks if rank.poll() is None]:
            now = time.monotonic()
            names = os.listdir(self._folder.dir)
            if signal.SIGUSR2 in self._signals:
                self._signals.discard(signal.SIGUSR2)
                self._warned()
            elif now >= self._halt_at:
                self._schedule(self._allocation())  # the limit may have been raised since
                if self._halt_at < now + _MARGIN:
                    self._halt()
            elif now >= self._refresh_at:
                self._schedule(self._allocation())
            if not stopping and (self._terminated or self._run.stop_request.name in os.listdir(self._run.dir)):
                stopping = True
                self._folder.raise_flag("halt")
                # A method that has not yet looked for the flag has not finished a step, so it has nothing to save.
                self._kill_at = min(self._kill_at, now + (self._time_to_stop() if "listening" in names else 0))
            if not failing and (any(rank.returncode for rank in ranks) or any(n.startswith("failure") for n in names)):
                failing = True
                self._kill_at = min(self._kill_at, now + _LINGER)
                if not self._through_srun:  # srun does this itself
                    for rank in running:
                        rank.terminate()
            if now >= min(self._kill_at, self._limit_at) or "abort" in names:
                return True
            running[0].ended(within=0.5)
        return False

    def _time_to_stop(self) -> float:
        """For the step in progress, which may be a slow one, and then a checkpoint."""
        return self._run.launch.warning + 3 * (self._run.progress().step_seconds or 0)

    def _end(self, ranks: Sequence[Child]) -> None:
        """A rank that finds this flag on SIGTERM kills its method and tidies up. srun answers SIGTERM with SIGKILL."""
        if running := [rank for rank in ranks if rank.poll() is None]:
            with suppress(OSError):
                self._folder.raise_flag("abort")
            for rank in running:
                rank.terminate()
            for rank in running:
                rank.end(patience=_LINGER)

    def _schedule(self, allocation: Allocation | None) -> None:
        """tp keeps the time itself, since Slurm's warning comes on a coarse tick. The ranks are told the limit too."""
        now = time.monotonic()
        self._refresh_at = now + _REFRESH
        if allocation is None:
            return
        end = math.inf if allocation.left is None else now + allocation.left
        self._halt_at = end - warning_lead(self._run.launch.warning, allocation.limit)
        self._limit_at = end - _MARGIN
        with suppress(OSError):  # a full disk is for the checkpoint to report
            self._folder.set_deadline(None if allocation.left is None else time.time() + allocation.left - _MARGIN)

    def _warned(self) -> None:
        allocation = self._allocation()
        self._schedule(allocation)
        if allocation is None or allocation.preempted or self._halt_at > time.monotonic() + _TICK:
            self._halt()

    def _halt(self) -> None:
        self._halt_at = math.inf
        if not self._folder.has("halt"):
            say("the job is about to end, so the ranks are to save and stop")
            self._folder.raise_flag("halt")

    def _check_progress(self, attempts: Sequence[Attempt]) -> None:
        here = (self._attempt.launch, self._checkpoint())
        count = sum((attempt.launch, attempt.checkpoint) == here for attempt in attempts)
        if count > self._run.launch.max_restarts:
            raise JobError(
                f"it was interrupted {count} times without reaching a new checkpoint; "
                "resume it with a longer --time, or on a partition that is not pre-empted"
            )

    def _requeue(self, *, timed_out: bool) -> None:
        # With Incomplete, Slurm leaves a job alone that the user has cancelled in the meantime.
        for tries_left in (2, 1, 0):
            try:
                slurm.call("scontrol", "requeue", *([] if timed_out else ["Incomplete"]), self._job or "")
                return
            except SlurmError as error:
                allocation = self._allocation()
                if allocation is not None and allocation.state != "RUNNING":
                    return  # Slurm has requeued it, or the user has cancelled it
                if not tries_left:
                    raise JobError(f"Slurm would not requeue it ({error}); go on with `tp job resume`") from None
                time.sleep(2)

    @property
    def _terminated(self) -> bool:
        return bool(self._signals - {signal.SIGUSR2})

    def _allocation(self) -> Allocation | None:
        with suppress(SlurmError):
            return slurm.allocation(self._timed_job) if self._timed_job else None
        return None

    def _checkpoint(self) -> int | None:
        latest = Checkpoints(self._run.dir).latest()
        return latest.step if latest else None

    def _record(self, outcome: Outcome | None = None, reason: str = "") -> None:
        attempt = self._attempt.but(ended=time.time(), outcome=outcome, reason=reason) if outcome else self._attempt
        History(attempts=(*self._earlier, attempt)).write(self._run.dir / "history.json")


def _own_job() -> str:
    """One element of an array has the array's id as its own, and requeueing that id would requeue them all."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
    return os.environ["SLURM_JOB_ID"]


def main() -> None:
    sys.exit(Supervisor(Run(Path(sys.argv[1]).resolve()), sys.argv[2:]).main())


if __name__ == "__main__":
    main()
