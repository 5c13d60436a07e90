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
from tp.cluster.patience import Patience, for_seconds, patiently, tries
from tp.cluster.slurm import Allocation, SlurmBusy, SlurmError
from tp.errors import InputError, JobError
from tp.node.clock import JobClock
from tp.node.compile_caches import discard_compile_caches
from tp.node.deaths import death_among, death_by_marks, death_in
from tp.node.logger_process import LoggerProcesses
from tp.node.outcome import Ending, outcome_of
from tp.node.requeue import Requeue, own_cluster, own_job
from tp.process.children import Child
from tp.runs import log
from tp.runs.checkpoints import Checkpoints
from tp.runs.disks import full_disk
from tp.runs.init_from import adopt_weights
from tp.runs.log import say
from tp.runs.lookup import note_launch
from tp.runs.records import Attempt, History, Outcome
from tp.runs.run import Run
from tp.runs.status import STOPPED

_LOOPBACK = "127.0.0.1"
_ASK_AT_END = 120
"""How long the record of an attempt's end may wait for a busy controller."""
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
        self._job = None if run.launch.local else own_job()
        # A local run inside salloc is never requeued, but it ends with that allocation.
        self._timed_job = self._job or (os.environ.get("SLURM_JOB_ID") if self._through_srun else None)
        self._attempt = Attempt(
            launch=len(run.record.launches) - 1,
            started=time.time(),
            nodes=os.environ["SLURM_JOB_NODELIST"] if self._through_srun else socket.gethostname(),
        )
        self._signals: set[int] = set()
        self._kill_at = math.inf
        self._death: str | None = None
        self._clock = JobClock(self._timed_job, run.launch.warning, self._folder)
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
            reason = full_disk(error, self._run.dir) or str(error)
        self._folder.free_reserve()
        self._await_loggers(outcome, 0 if self._terminated else _LOGGERS_BRIEF)
        if outcome in ("completed", "pruned", "failed"):  # a cache may be what a run failed on
            discard_compile_caches(self._run.dir)
        self._record(outcome, reason)
        self._await_loggers(outcome, _LOGGERS_BRIEF if self._terminated else _LOGGERS_LONG)
        self._loggers.end()
        say(f"{outcome}: {reason}" if reason else outcome)
        return 0 if outcome == "completed" else 1  # a job that waits on this one starts only after 0

    def _try(self) -> tuple[Outcome, str]:
        if self._run.launch.unconfirmed:
            note_launch(self._run, job=self._job, cluster=own_cluster(self._run.launch), unconfirmed=None)
        self._attempt = self._attempt.but(checkpoint=self._checkpoint())
        self._folder.create()
        self._record()
        restart = f", from step {self._attempt.checkpoint}" if self._attempt.checkpoint is not None else ""
        say(f"attempt {len(self._earlier) + 1} of {self._run.id} starts on {self._attempt.nodes}{restart}")
        if self._run.stop_request.exists():
            return "stopped", STOPPED
        self._check_progress(self._earlier)
        adopt_weights(self._run)
        self._clock.set(self._allocation(self._may_start))
        self._loggers.start()
        code, killed = self._run_ranks()
        # How the job stands with Slurm matters only where the ranks have not simply finished.
        finished = code == 0 and not killed and not self._folder.has("interrupted")
        allocation = None if finished else self._allocation(self._while_alive(_ASK_AT_END))
        ending = Ending(code=code, killed=killed, terminated=self._terminated, allocation=allocation, death=self._death)
        outcome, reason = outcome_of(self._run, self._folder, ending)
        if outcome == "requeued":
            return self._requeue(reason)
        return outcome, reason

    def _requeue(self, reason: str) -> tuple[Outcome, str]:
        self._check_progress([*self._earlier, self._attempt])
        self._record("requeued", reason)  # first, since Slurm ends a job that it requeues
        self._await_loggers("requeued", 0 if self._terminated else _LOGGERS_BRIEF)
        # Only the controller ends a job, so there is time for as long as it is away.
        try:
            new_job = Requeue(self._run, self._job or "", lambda: not self._stop_requested).go()
        except JobError:
            if not self._stop_requested:
                raise
            return "stopped", STOPPED
        return "requeued", f"{reason}, as job {new_job}" if new_job else reason

    def _await_loggers(self, outcome: Outcome, seconds: float) -> None:
        self._loggers.finish(outcome, min(time.monotonic() + seconds, self._clock.limit_at))

    def _run_ranks(self) -> tuple[int, bool]:
        """Their worst exit status, and whether they were given up on."""
        try:
            env = patiently(self._environment, self._may_start)
        except SlurmBusy:
            return 1, True
        for _ in tries(self._may_start):
            logged = log.size(self._run)
            ranks = self._start(env)
            try:
                killed = self._watch(ranks)
                self._death = death_among(ranks, through_srun=self._through_srun)
            finally:
                self._clock.close()
                self._end(ranks)
            if not killed:
                self._death = self._death or death_in(log.srun_errors(self._run, logged))
            if not killed or self._folder.first_failure():
                self._death = self._death or death_by_marks(self._folder)
            code = max(abs(rank.returncode or 0) for rank in ranks)
            if killed or code == 0 or not self._turned_away(logged):
                return code, killed
            say("srun got no answer from Slurm, and will be started again")
        return 1, True

    def _turned_away(self, logged: int) -> bool:
        """Whether srun gave up on a busy controller before any rank began."""
        began = self._folder.has("port") or self._folder.first_failure() is not None
        return not began and bool(slurm.BUSY.search(log.srun_errors(self._run, logged)))

    def _may_start(self) -> bool:
        return not (self._terminated or self._stop_requested) and time.monotonic() < self._clock.halt_at

    def _while_alive(self, seconds: float) -> Patience:
        in_time = for_seconds(seconds)
        return lambda: in_time() and not (self._terminated or self._stop_requested)

    def _environment(self) -> dict[str, str]:
        """Addresses are looked up here, since a rank's container has no Slurm commands."""
        launch = self._run.launch
        env = {**os.environ, "TP_ATTEMPT": str(len(self._earlier)), "MASTER_ADDR": _LOOPBACK, "TP_LAST_ADDR": _LOOPBACK}
        env["TP_RANKS_PER_NODE"] = str(launch.ranks // launch.nodes)
        if launch.nodes > 1:
            env["MASTER_ADDR"], env["TP_LAST_ADDR"] = slurm.end_addresses(self._attempt.nodes)
        if self._job and self._run.record.entry:  # such as a server, which must say where it is reached
            env["TP_FIRST_ADDR"] = slurm.address(os.environ["SLURMD_NODENAME"])
        return env

    def _start(self, env: dict[str, str]) -> list[Child]:
        if self._through_srun:
            # A busy controller may make a step after srun has given up on it. srun then asks for another, which would
            # wait for ever for the CPUs of the first.
            exclusive = any(word.startswith("--exclusive") for word in self._command)  # srun refuses the two together
            overlap = {} if exclusive else {"SLURM_OVERLAP": "1"}
            return [Child(self._command, env | overlap, orphaned=signal.SIGTERM)]
        each = (env | {"TP_LOCAL_RANK": str(rank)} for rank in range(self._run.launch.ranks))
        return [Child(self._command, own, orphaned=signal.SIGHUP) for own in each]

    def _watch(self, ranks: Sequence[Child]) -> bool:
        """Returns when the ranks have ended, or with True when they may be waited for no longer."""
        stopping = failing = False
        while running := [rank for rank in ranks if rank.poll() is None]:
            now = time.monotonic()
            names = os.listdir(self._folder.dir)
            if signal.SIGUSR2 in self._signals:
                self._signals.discard(signal.SIGUSR2)
                self._clock.warn()
            if self._clock.calls_halt():
                self._halt()
            if not stopping and (self._terminated or self._stop_requested):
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
            if now >= min(self._kill_at, self._clock.limit_at) or "abort" in names:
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

    def _halt(self) -> None:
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

    @property
    def _terminated(self) -> bool:
        return bool(self._signals - {signal.SIGUSR2})

    @property
    def _stop_requested(self) -> bool:
        return self._run.stop_request.name in os.listdir(self._run.dir)

    def _allocation(self, patience: Patience) -> Allocation | None:
        if job := self._timed_job:
            with suppress(SlurmError):
                return patiently(lambda: slurm.allocation(job), patience)
        return None

    def _checkpoint(self) -> int | None:
        latest = Checkpoints(self._run.dir).latest()
        return latest.step if latest else None

    def _record(self, outcome: Outcome | None = None, reason: str = "") -> None:
        attempt = self._attempt.but(ended=time.time(), outcome=outcome, reason=reason) if outcome else self._attempt
        History(attempts=(*self._earlier, attempt)).write(self._run.dir / "history.json")


def main() -> None:
    sys.exit(Supervisor(Run(Path(sys.argv[1]).resolve()), sys.argv[2:]).main())


if __name__ == "__main__":
    main()
