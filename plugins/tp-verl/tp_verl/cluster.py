"""This node's part of the job's own Ray cluster."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tp import Job
from tp.errors import Interrupted, JobError
from tp.process.reaper import kept

_RAY = [sys.executable, "-P", str(Path(__file__).with_name("ray_cli.py"))]
_JOIN_SECONDS = 900
_TRIES = 4
"""Ray gives its processes a fixed time to start, which a cold shared file system can take for the imports alone."""
_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
"""verl sets these for its own workers."""
_PATIENT = {"RAY_health_check_timeout_ms": "60000", "RAY_worker_register_timeout_seconds": "600"}
_ON_DEMAND = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
"""Ray would start an idle process for each CPU that it counts."""


class RayNode:
    """It never calls `ray stop`, which would end the Ray of the user's other jobs on this node too."""

    def __init__(self, job: Job, shared: Path, more: dict[str, str], least_cpus: int) -> None:
        """The nodes tell each other that they have joined through files in ``shared``."""
        self._job, self._shared = job, shared
        self._least_cpus = least_cpus
        self._head = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._ray: subprocess.Popen[bytes] | None = None
        inherited = {name: value for name, value in os.environ.items() if name not in _OF_A_RANK}
        self.env = _PATIENT | _ON_DEMAND | inherited | more
        """What a program needs to find the cluster."""
        self.env |= {"RAY_USAGE_STATS_ENABLED": "0", "PYTHONUNBUFFERED": "1"}
        if self._head[0].startswith("127."):
            self.env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Ray's only way to stay on the loopback address
        if job.device == "cuda":
            self.env.pop("ROCR_VISIBLE_DEVICES", None)  # Slurm may set it beside CUDA's, which verl refuses

    @contextmanager
    def running(self) -> Iterator[None]:
        """Runs the template's command, and enters once all nodes have joined."""
        if self._job.rank:
            self.wait(lambda: self._joined(0), _JOIN_SECONDS)
        # The rank's folder is removed even after a kill. But Ray's sockets go in here, and their paths must be short.
        own = str(self._job.pulse.parent) if self._job.pulse else "/tmp"
        parent = own if len(own) <= 24 else "/tmp"
        with tempfile.TemporaryDirectory(prefix="ray-", dir=parent, ignore_cleanup_errors=True) as scratch:
            self.env["RAY_TMPDIR"] = scratch
            try:
                with self._start():
                    self.env["RAY_ADDRESS"] = "{}:{}".format(*self._head)
                    self.wait(lambda: self._joined(*range(self._job.world_size)), _JOIN_SECONDS)
                    yield
            except JobError:
                with suppress(OSError):
                    shutil.copytree(f"{scratch}/session_latest/logs", self._shared / f"ray-logs.{self._job.rank}")
                raise

    def wait(self, done: Callable[[], object], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while not done():
            if self._job.stop_requested():
                raise Interrupted
            if self._ray and self._ray.poll() is not None:
                raise JobError(f"Ray ended with status {self._ray.returncode}; its logs are in {self._shared}")
            if time.monotonic() > deadline:
                raise JobError(f"Ray's nodes did not meet in {seconds:g} s; check that they can reach each other")
            time.sleep(0.5)

    def _start(self) -> ExitStack:
        rank = self._job.rank
        cpus = int(os.environ.get("SLURM_CPUS_PER_TASK") or len(os.sched_getaffinity(0)))
        given = {
            "MASTER_ADDR": self._head[0],
            "MASTER_PORT": self._head[1],
            "TP_NODE_ADDR": _own_address(self._head),
            "TP_NODE_CPUS": max(cpus, self._least_cpus),
        }
        variables = "".join(f"{name}={shlex.quote(str(value))}; " for name, value in given.items())
        command = os.environ["TP_RAY_WORKER" if rank else "TP_RAY_HEAD"]
        script = f'{variables}ray() {{ exec {shlex.join(_RAY)} "$@"; }}; {command}'
        env = self.env | {"TP_RAY_JOINED": str(self._shared / f"joined.{rank}")}
        for _ in range(_TRIES):
            with ExitStack() as stack:
                ray = stack.enter_context(kept(["bash", "-c", script], env, self._job.context.folder))
                self.wait(lambda ray=ray: self._joined(rank) or ray.poll() is not None, _JOIN_SECONDS)  # type: ignore[misc]
                if self._joined(rank):
                    self._ray = ray
                    return stack.pop_all()
        raise JobError(f"Ray did not start in {_TRIES} tries; see the log, and its own in {self._shared}")

    def _joined(self, *ranks: int) -> bool:
        return {f"joined.{rank}" for rank in ranks} <= set(os.listdir(self._shared))


def _own_address(head: tuple[str, int]) -> str:
    """The one on the network that leads to the head. Connecting a datagram socket sends nothing."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect(head)
        return str(probe.getsockname()[0])
