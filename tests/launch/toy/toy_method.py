"""A method without torch. Like a real one, its ranks meet at MASTER_PORT, agree on when to stop, save and resume."""

import json
import os
import resource
import signal
import socket
import subprocess
import time
from pathlib import Path
from typing import Literal

from tp import Recipe, Section, hookimpl, setting
from tp.errors import Interrupted, JobError
from tp.runs.checkpoints import Checkpoints


class ToyConfig(Section):
    steps: int = setting(3, "How many steps to take.", ge=1)
    pause: float = setting(0.0, "Seconds that a step takes.")
    rate: float = setting(1.0, "What a step adds to the weight.", gt=0)
    note: str = setting("", "Any text.")
    save_period: int = setting(2, "Steps between checkpoints; 0 is never, not even when asked to stop.")
    hold: int | None = setting(None, "From this step on it crawls, until a file named `go` is in the run directory.")
    fault: Literal["none", "raise", "kill", "kill_rank", "hang", "nan"] = setting(
        "none", "What befalls the last rank at step 3."
    )


@hookimpl
def tp_recipes():
    names = {"name": "toy/count", "summary": "Counts", "schema": "toy_method:ToyConfig", "run": "toy_method:run"}
    return [Recipe(**names, objective="val/accuracy", maximize=True, flags={})]


class Ring:
    def __init__(self, job):
        self.first, address = job.rank == 0, (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        if self.first:
            with socket.create_server(address) as server:
                self.peers = [server.accept()[0] for _ in range(job.world_size - 1)]
            return
        while (peer := socket.socket()).connect_ex(address):
            time.sleep(0.05)
        self.peers = [peer]

    def any(self, flag):
        if not self.first:
            self.peers[0].sendall(bytes([flag]))
            return _received(self.peers[0])
        flag = any([flag, *map(_received, self.peers)])
        for peer in self.peers:
            peer.sendall(bytes([flag]))
        return flag


def _received(peer):
    if not (flag := peer.recv(1)):
        raise RuntimeError("Connection closed by peer")  # as gloo says
    return flag[0]


def run(job):
    config, checkpoints = job.config, Checkpoints(job.dir)
    helper = subprocess.Popen(["sleep", "600"])  # like a reward worker, which must not outlive the job
    wanted = ("RANK", "LOCAL_", "WORLD", "MASTER", "OMP", "TRITON", "TUNEPLANE", "SLURMD_NODE", "GLOO", "TOY")
    seen = {name: value for name, value in os.environ.items() if name.startswith(wanted)}
    seen["open_files"] = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    kernel = Path(os.environ["TRITON_CACHE_DIR"], "kernel")
    seen["compiled"] = kernel.read_text() if kernel.exists() else None
    if config.note == "compile":
        kernel.parent.mkdir(exist_ok=True)
        kernel.write_text(f"by rank {job.rank} at {kernel}")
    (job.dir / f"seen.{job.rank}").write_text(
        json.dumps({**seen, "note": config.note, "pids": [os.getpid(), helper.pid]})
    )
    ring, latest = Ring(job), checkpoints.latest()
    source = latest.path if latest else job.init_from
    weight = float(Path(source, "weight").read_text()) if source else 0.0
    job.rewind(latest.step if latest else -1)
    job.plan_steps(config.steps)
    for step in range((latest.step if latest else 0) + 1, config.steps + 1):
        held = config.hold is not None and step >= config.hold and not (job.dir / "go").exists()
        time.sleep(0.5 if held else config.pause)
        job.beat()
        loss = _misbehave(config.fault) if step == 3 and job.rank == job.world_size - 1 else 1 / step
        ring.any(False)
        weight += config.rate
        job.log(step, {"train/loss": loss, "train/reward": weight, "perf/tokens": 100, "perf/step_s": 0.5})
        job.log(step, {"val/accuracy": weight})
        job.log_samples(step, [{"split": "train", "prompt": "1 + 1?", "completion": config.note, "reward": 1.0}])
        stop = ring.any(job.stop_requested()) and step < config.steps
        if job.rank == 0 and config.save_period and (stop or step % config.save_period == 0 or step == config.steps):
            checkpoints.draft(step).mkdir(parents=True, exist_ok=True)
            (checkpoints.draft(step) / "weight").write_text(str(weight))
            checkpoints.publish(step, {"val/accuracy": weight}, {})
        if stop:
            raise Interrupted


def selftest(job):
    job.log(1, {"ranks": job.world_size})
    if job.world_size > 1:
        raise JobError("the all-reduce is wrong")


def _misbehave(fault):
    if fault == "raise":
        raise ValueError(f"no good, said the server to {os.environ.get('JUDGE_API_KEY')}")
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "kill_rank":
        os.kill(os.getppid(), signal.SIGKILL)
    if fault in ("hang", "kill_rank"):
        time.sleep(600)
    return float("nan") if fault == "nan" else 1 / 3
