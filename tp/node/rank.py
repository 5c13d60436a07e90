"""What srun starts for each device: ``python -m tp.node.rank RUN_DIR``.

The method runs in a child process. This one stays outside it, so it can tell what a crashed or hung rank cannot.
"""

import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tp.cluster.gpus import visible_gpus
from tp.errors import JobError
from tp.node.compile_caches import compile_caches
from tp.node.deaths import alive, killed_by
from tp.node.monitor import Monitor, check_gpus
from tp.node.network import allow_open_files
from tp.node.placement import Placement, reserve_port
from tp.process.children import Child
from tp.runs.files import replace
from tp.runs.records import Failure
from tp.runs.run import Run

_PORT_WAIT = 900
"""Rank 0 may have a container image to unpack first."""


class Rank:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._attempt = run.attempt(int(os.environ["TP_ATTEMPT"]))
        self._place = Placement.here(os.environ)
        self._terminated = self._orphaned = False
        signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_orphaned", True))
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))

    def main(self) -> int:
        place, launch = self._place, self._run.launch
        with alive(self._attempt, place.rank, place.node), ExitStack() as stack:
            try:
                allow_open_files(place.world_size)
                gpus = visible_gpus() if launch.device == "cuda" else []
                if launch.device == "cuda":
                    check_gpus(launch, gpus)
                scratch = Path(
                    stack.enter_context(tempfile.TemporaryDirectory(prefix="tp-", ignore_cleanup_errors=True))
                )
                port = self._publish_port(stack) if place.rank == 0 else self._await_port()
                hardware = gpus[0].name if gpus else launch.device
                caches = stack.enter_context(compile_caches(self._run.dir, place.rank, hardware))
            except (JobError, OSError) as error:
                self._fail(str(error), time.time())
                return 1
            env = place.environment(port, caches.root, os.environ, cpu=launch.device == "cpu")
            env["TP_PULSE"] = str(scratch / "pulse")
            # -P keeps the working directory off sys.path, where a user's random.py would hide Python's.
            worker = Child([sys.executable, "-u", "-P", "-m", "tp.node.worker", str(self._run.dir)], env)
            stack.callback(worker.end)
            monitor = Monitor(self._run.dir / "nodes" / f"{place.node}.jsonl", gpus) if place.local_rank == 0 else None
            code = self._watch(worker, scratch / "pulse", monitor)
            if code == 0 and self._attempt.has("interrupted"):
                caches.save()
            return code

    def _publish_port(self, stack: ExitStack) -> int:
        port: int = stack.enter_context(reserve_port()).getsockname()[1]
        replace(self._attempt.dir / "port", str(port))
        return port

    def _await_port(self) -> int:
        deadline = time.monotonic() + _PORT_WAIT
        while not self._attempt.has("port"):
            if self._terminated or self._orphaned:
                sys.exit(1)
            if time.monotonic() > deadline:
                raise JobError(f"rank 0 did not start in {_PORT_WAIT} s; check that the nodes share {self._run.dir}")
            time.sleep(0.1)
        return int((self._attempt.dir / "port").read_text())

    def _watch(self, worker: Child, pulse: Path, monitor: Monitor | None) -> int:
        patience = self._run.launch.hang_timeout
        last_beat, silence = 0.0, 0.0
        while not worker.ended(within=0.25):
            if self._orphaned:
                return 1
            if monitor:
                monitor.tick()
            # Counted in ticks, not on the clock, so that a job which Slurm suspended does not wake up as hung.
            beat = pulse.stat().st_mtime if pulse.exists() else 0.0
            last_beat, silence = beat, silence + 0.25 if beat and beat == last_beat else 0.0
            if patience and silence > patience:
                message = (
                    f"hung, with no sign of life for {patience} s, perhaps waiting for another rank; the log shows "
                    "where each stood. If a step can take that long, raise hang_timeout in the profile"
                )
                self._fail(message, beat, hung=True)
                return self._abandon(worker, dump=True)
            if self._terminated:
                # srun's word that another rank has failed, or Slurm's that the job is about to end.
                self._terminated = False
                failure = self._attempt.first_failure()
                if failure or self._attempt.has("abort"):
                    return self._abandon(worker, dump=bool(failure and failure.hung))
                self._attempt.raise_flag("halt")
        return self._explain(worker.returncode)

    def _abandon(self, worker: Child, *, dump: bool) -> int:
        if dump:
            time.sleep(0.02 * (self._place.rank % 64))  # so that the ranks' stacks do not interleave
            print(f"tp: rank {self._place.rank} stood here:", flush=True)
            worker.send_signal(signal.SIGUSR1)
            worker.ended(within=1)
        return 1

    def _explain(self, code: int) -> int:
        if code == 0:
            return 0
        if self._attempt.has(self._attempt.failure_path(self._place.rank).name):
            return 1
        if code > 0:
            self._fail(f"exited with status {code}; see the log", time.time())
        elif code != -signal.SIGTERM or not (self._attempt.has("halt") or self._terminated):
            self._fail(killed_by(-code), time.time())
        return 1

    def _fail(self, message: str, moment: float, *, hung: bool = False) -> None:
        rank, node = self._place.rank, self._place.node
        print(f"tp: rank {rank} on {node}: {message}", flush=True)
        Failure(rank=rank, node=node, time=moment, message=message, hung=hung).write(self._attempt.failure_path(rank))


def main() -> None:
    sys.exit(Rank(Run(Path(sys.argv[1]).resolve())).main())


if __name__ == "__main__":
    main()
