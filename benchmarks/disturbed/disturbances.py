"""What may befall a job. Each returns whether it found something to strike."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random

import psutil

from tp.cluster import slurm
from tp.runs.checkpoints import Checkpoints
from tp.runs.run import Run


@dataclass
class Disturber:
    run_dir: Path
    sandbox: Path
    draw: Random

    def kinds(self) -> dict[str, Callable[[], bool]]:
        return {
            "A worker is killed": lambda: self._kill("tp.node.worker"),
            "A rank is killed": lambda: self._kill("tp.node.rank"),
            "srun is killed": lambda: self._kill("srun"),
            "The supervisor is killed": lambda: self._kill("tp.node.supervisor"),
            "A reward worker is killed": self._kill_reward_worker,
            "The job is requeued": self._requeue,
            "The job is pre-empted": self._preempt,
            "The controller is paused for 5 to 25 s": self._pause,
            "The job is requeued, and its newest checkpoint is damaged": self._damage,
        }

    def _processes(self, program: str) -> list[psutil.Process]:
        """Only this run's: they have its folder as an argument."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, ValueError):
                command = process.cmdline()
                if str(self.run_dir) in command:
                    name = "srun" if Path(command[0]).name == "srun" else command[command.index("-m") + 1]
                    found += [process] if name == program else []
        return found

    def _kill_one(self, processes: list[psutil.Process]) -> bool:
        with suppress(IndexError, psutil.Error):
            self.draw.choice(processes).kill()
            return True
        return False

    def _kill(self, program: str) -> bool:
        found = self._processes(program)
        pids = {process.pid for process in found}
        return self._kill_one([process for process in found if process.ppid() not in pids])  # srun forks a helper

    def _kill_reward_worker(self) -> bool:
        with suppress(psutil.Error):
            children = [child for worker in self._processes("tp.node.worker") for child in worker.children()]
            return self._kill_one([child for child in children if "tp.rewards.worker" in " ".join(child.cmdline())])
        return False

    def _job(self) -> str:
        return Run(self.run_dir).launch.job or ""

    def _requeue(self, command: str = "requeue") -> bool:
        with suppress(slurm.SlurmError):
            slurm.call("scontrol", command, self._job())
            return True
        return False

    def _preempt(self) -> bool:
        slurm.call(
            "sbatch", "--wait", "--nodelist=node2", "--mem=600G", "--output=/dev/null", "--wrap=true", timeout=300
        )
        return True

    def _pause(self) -> bool:
        controller = int((self.sandbox / "run/slurmctld.pid").read_text())
        os.kill(controller, signal.SIGSTOP)
        try:
            time.sleep(self.draw.uniform(5, 25))
        finally:
            os.kill(controller, signal.SIGCONT)
        return True

    def _damage(self) -> bool:
        checkpoints = Checkpoints(self.run_dir)
        if len(checkpoints.readable()) < 3 or not self._requeue("requeuehold"):
            return False
        while self._processes("tp.node.worker"):
            time.sleep(0.2)
        newest = checkpoints.readable()[-1]
        file = newest.path / self.draw.choice(["checkpoint.json", *sorted(newest.files)])
        content = bytearray(file.read_bytes())
        place = self.draw.randrange(len(content))
        if self.draw.random() < 0.5:
            content[place] ^= 1 << self.draw.randrange(8)
        else:
            del content[place:]
        file.write_bytes(content)
        slurm.call("scontrol", "release", self._job())
        return True
