"""What the job's script becomes: ``python -m tp.launch.supervisor RUN_DIR COMMAND...``.

It starts the ranks, tells them when to save and stop, records how the attempt ended, and requeues the job.
"""

import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tp.errors import InputError, JobError
from tp.launch import process
from tp.launch.weights import adopt_weights
from tp.plan.durations import warning_lead
from tp.runs import slurm
from tp.runs.checkpoints import Checkpoints
from tp.runs.records import Attempt, History, Outcome
from tp.runs.run import Run
from tp.runs.slurm import Allocation, SlurmError
from tp.runs.status import last_words

_TICK = 60
"""Slurm may send its warning this much too early."""
_MARGIN = 3
"""Ranks that have not saved this long before the end are killed, so that there is time to requeue."""
_LINGER = 10
"""How long the other ranks may outlive a failed one."""


def stalled(attempts: Sequence[Attempt], launch: int, checkpoint: int | None) -> int:
    """How many attempts of this launch have left no newer checkpoint than they found."""
    return sum(attempt.launch == launch and attempt.checkpoint == checkpoint for attempt in attempts)


class Supervisor:
    def __init__(self, run: Run, command: Sequence[str]) -> None:
        self._run, self._command = run, command
        self._earlier = run.history().attempts
        self._folder = run.attempt(len(self._earlier))
        self._through_srun = Path(command[0]).name == "srun"
        self._job = None if run.launch.local else os.environ["SLURM_JOB_ID"]
        self._attempt = Attempt(
            launch=len(run.record.launches) - 1,
            started=time.time(),
            nodes=os.environ["SLURM_JOB_NODELIST"] if self._through_srun else socket.gethostname(),
            checkpoint=self._checkpoint(),
        )
        self._signals: set[int] = set()
        self._halt_at = self._kill_at = math.inf
        self._killed = False
        for number in (signal.SIGUSR2, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda number, _: self._signals.add(number))

    def main(self) -> int:
        self._record()
        restart = f", from step {self._attempt.checkpoint}" if self._attempt.checkpoint is not None else ""
        _say(f"attempt {len(self._earlier) + 1} of {self._run.id} starts on {self._attempt.nodes}{restart}")
        try:
            outcome, reason = self._try()
        except (InputError, JobError, OSError) as error:
            outcome, reason = "failed", str(error)
        self._record(outcome, reason)
        if outcome == "requeued":
            outcome, reason = self._requeue(reason)
        _say(f"{outcome}: {reason}" if reason else outcome)
        return 0 if outcome == "completed" else 1  # a job that waits on this one starts only after 0

    def _try(self) -> tuple[Outcome, str]:
        if self._run.stop_request.exists():
            return "stopped", "stopped with `tp job stop`"
        self._check_progress(self._earlier)
        adopt_weights(self._run)
        self._folder.dir.mkdir(parents=True, exist_ok=True)
        self._schedule(self._allocation())
        ranks = self._start()
        try:
            self._watch(ranks)
        finally:
            self._end(ranks)
        return self._verdict(max(abs(rank.returncode or 0) for rank in ranks))

    def _start(self) -> list[subprocess.Popen[bytes]]:
        launch = self._run.launch
        address = slurm.first_address(self._attempt.nodes) if launch.nodes > 1 else "127.0.0.1"
        env = {**os.environ, "TP_ATTEMPT": str(len(self._earlier)), "MASTER_ADDR": address}
        if self._through_srun:
            return [process.spawn(self._command, env, orphaned=signal.SIGTERM)]
        return [process.spawn(self._command, env | {"TP_LOCAL_RANK": str(rank)}) for rank in range(launch.devices)]

    def _watch(self, ranks: Sequence[subprocess.Popen[bytes]]) -> None:
        stopping = failing = False
        while running := [rank for rank in ranks if rank.poll() is None]:
            now, names = time.monotonic(), os.listdir(self._folder.dir)
            if signal.SIGUSR2 in self._signals:
                self._signals.discard(signal.SIGUSR2)
                self._warned()
            elif now >= self._halt_at:
                self._schedule(self._allocation())  # the limit may have been raised since
                if self._halt_at < now + _MARGIN:
                    self._halt()
            if not stopping and (self._terminated or self._run.stop_request.name in os.listdir(self._run.dir)):
                stopping = True
                self._folder.raise_flag("halt")
                # A method that has not yet looked for the flag has not finished a step, so it has nothing to save.
                self._kill_at = min(self._kill_at, now + (self._run.launch.warning if "listening" in names else 0))
            if not failing and (any(rank.returncode for rank in ranks) or any(n.startswith("failure") for n in names)):
                failing = True
                self._kill_at = min(self._kill_at, now + _LINGER)
                for rank in () if self._through_srun else running:  # srun does this itself
                    rank.terminate()
            if now >= self._kill_at or "abort" in names:
                self._killed = True
                return
            process.ended(running[0], within=0.5)

    def _end(self, ranks: Sequence[subprocess.Popen[bytes]]) -> None:
        """A rank that finds this flag on SIGTERM kills its method and tidies up. srun answers SIGTERM with SIGKILL."""
        if running := [rank for rank in ranks if rank.poll() is None]:
            with suppress(OSError):
                self._folder.raise_flag("abort")
            for rank in running:
                rank.terminate()
            for rank in running:
                if not process.ended(rank, within=_LINGER):
                    process.send(rank, signal.SIGKILL)

    def _schedule(self, allocation: Allocation | None) -> None:
        """tp keeps the time itself, since Slurm's warning comes on a coarse tick."""
        if allocation is None:
            return
        end = math.inf if allocation.left is None else time.monotonic() + allocation.left
        self._halt_at, self._kill_at = end - warning_lead(self._run.launch.warning, allocation.limit), end - _MARGIN

    def _warned(self) -> None:
        allocation = self._allocation()
        self._schedule(allocation)
        if allocation is None or allocation.preempted or self._halt_at > time.monotonic() + _TICK:
            self._halt()

    def _halt(self) -> None:
        self._halt_at = math.inf
        if not self._folder.has("halt"):
            _say("the job is about to end, so the ranks are to save and stop")
            self._folder.raise_flag("halt")

    def _verdict(self, code: int) -> tuple[Outcome, str]:
        folder, failure = self._folder, self._folder.first_failure()
        if code == 0 and not (failure or self._killed or folder.has("interrupted")):
            return "completed", ""
        allocation = self._allocation()
        cancelled = self._terminated or (allocation is not None and allocation.state != "RUNNING")
        preempted = allocation is not None and allocation.preempted
        if self._run.stop_request.exists() or (cancelled and not self._job):
            unsaved = f"; rank {failure.rank} failed meanwhile: {failure.message}" if failure and not cancelled else ""
            return "stopped", (
                "stopped with `tp job stop`" if self._run.stop_request.exists() else "interrupted"
            ) + unsaved
        if cancelled and not (allocation and allocation.reason == "TimeLimit" and not preempted):
            return "terminated", "Slurm ended the job"  # never requeued from here, since it may be a user's scancel
        if failure and not (cancelled or preempted):
            return "failed", f"rank {failure.rank} on {failure.node}: {failure.message}"
        if folder.has("pruned"):
            return "pruned", f"stopped early at step {self._run.progress().step}, behind the rest of its sweep"
        if not (cancelled or self._killed or folder.has("halt")):
            return "failed", f"the ranks ended with status {code}: {last_words(self._run)}"
        if not self._job:
            return "stopped", "interrupted"
        self._check_progress([*self._earlier, self._attempt])
        return "requeued", "requeued after pre-emption" if preempted else "requeued at its time limit"

    def _check_progress(self, attempts: Sequence[Attempt]) -> None:
        count = stalled(attempts, self._attempt.launch, self._checkpoint())
        if count > self._run.launch.max_restarts:
            raise JobError(
                f"it was interrupted {count} times without reaching a new checkpoint; "
                "resume it with a longer --time, or on a partition that is not pre-empted"
            )

    def _requeue(self, reason: str) -> tuple[Outcome, str]:
        try:
            slurm.call("scontrol", "requeue", self._job or "")
        except SlurmError as error:
            refusal = f"it could not be {reason} ({error}); go on with `tp job resume {self._run.id}`"
            if (allocation := self._allocation()) is None or allocation.state == "RUNNING":
                self._record("failed", refusal)
                return "failed", refusal
        return "requeued", reason

    @property
    def _terminated(self) -> bool:
        return bool(self._signals - {signal.SIGUSR2})

    def _allocation(self) -> Allocation | None:
        with suppress(SlurmError):
            return slurm.allocation(self._job) if self._job else None
        return None

    def _checkpoint(self) -> int | None:
        latest = Checkpoints(self._run.dir).latest()
        return latest.step if latest else None

    def _record(self, outcome: Outcome | None = None, reason: str = "") -> None:
        attempt = self._attempt.but(ended=time.time(), outcome=outcome, reason=reason) if outcome else self._attempt
        History(attempts=(*self._earlier, attempt)).write(self._run.dir / "history.json")


def _say(text: str) -> None:
    with suppress(OSError):  # the log may be on a full disk
        print(f"tp: {time.strftime('%Y-%m-%d %H:%M:%S')} {text}", flush=True)


if __name__ == "__main__":
    sys.exit(Supervisor(Run(Path(sys.argv[1]).resolve()), sys.argv[2:]).main())
