"""This node's part of the job's own Ray cluster."""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tp import Job
from tp.errors import Interrupted, JobError
from tp.launch.keeper import kept

_RAY = [sys.executable, "-P", str(Path(__file__).with_name("ray_cli.py"))]
_JOIN_SECONDS = 900
_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
"""verl sets these for its own workers."""


@dataclass(frozen=True)
class Node:
    job: Job
    env: dict[str, str]
    """What a program needs to find the cluster."""
    ray: subprocess.Popen[bytes] | None = None

    def wait(self, done: Callable[[], object], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while not done():
            if self.job.stop_requested():
                raise Interrupted
            if self.ray and self.ray.poll() is not None:
                raise JobError(f"Ray ended with status {self.ray.returncode}; see the log")
            if time.monotonic() > deadline:
                raise JobError(f"Ray's nodes did not meet in {seconds:g} s; check that they can reach each other")
            time.sleep(0.5)


@contextmanager
def ray_node(job: Job, more: dict[str, str]) -> Iterator[Node]:
    """Runs the template's command. On the first node it returns once all have joined.

    It never calls `ray stop`, which would end the Ray of the user's other jobs on this node too.
    """
    head = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    command = os.environ["TP_RAY_WORKER" if job.rank else "TP_RAY_HEAD"]
    with ExitStack() as stack:
        # Ray's sockets go in here, and their paths must be short.
        scratch = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True)
        )
        env = {name: value for name, value in os.environ.items() if name not in _OF_A_RANK} | more
        env |= {"RAY_TMPDIR": scratch, "RAY_USAGE_STATS_ENABLED": "0", "PYTHONUNBUFFERED": "1"}
        if head[0].startswith("127."):
            env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Ray's only way to stay on the loopback address
        if job.device == "cuda":
            env.pop("ROCR_VISIBLE_DEVICES", None)  # Slurm may set it beside CUDA's, which verl refuses
        if job.rank:
            Node(job, env).wait(lambda: _listens(head), _JOIN_SECONDS)
        given = {"MASTER_ADDR": head[0], "MASTER_PORT": head[1], "TP_NODE_ADDR": _own_address(head)}
        given["TP_NODE_CPUS"] = os.environ.get("SLURM_CPUS_PER_TASK") or len(os.sched_getaffinity(0))
        variables = "".join(f"{name}={shlex.quote(str(value))}; " for name, value in given.items())
        script = f'{variables}ray() {{ exec {shlex.join(_RAY)} "$@"; }}; {command}'
        ray = stack.enter_context(kept(["bash", "-c", script], env, job.context.folder))
        node = Node(job, env | {"RAY_ADDRESS": f"{head[0]}:{head[1]}"}, ray)
        if job.rank == 0:
            node.wait(lambda: _listens(head), _JOIN_SECONDS)
            with kept([*_RAY, "wait", str(job.world_size)], node.env, job.context.folder) as waiting:
                node.wait(lambda: waiting.poll() is not None, _JOIN_SECONDS)
            if waiting.returncode:
                raise JobError("could not connect to the job's Ray; see the log")
        yield node


def _listens(address: tuple[str, int]) -> bool:
    with suppress(OSError), socket.create_connection(address, timeout=5):
        return True
    return False


def _own_address(head: tuple[str, int]) -> str:
    """The one on the network that leads to the head. Connecting a datagram socket sends nothing."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect(head)
        return str(probe.getsockname()[0])
