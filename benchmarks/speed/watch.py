"""Times a command's steps and follows its memory from outside, so that both sides are measured by the same code."""

import json
import math
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pynvml

_TICK = 0.05


@dataclass(frozen=True)
class Watched:
    ends: list[float]
    """Seconds from the command's start to the end of each step."""
    memory_gib: float
    gpu_memory_gib: float | None


class _Memory:
    """The peak of a process tree's proportional set size.

    Reading that walks the page tables. So the resident size is followed, which is cheap, and what it counts twice is
    measured only at a new high, and at most every two seconds.
    """

    def __init__(self, pid: int, gpus: bool) -> None:
        self._root, self._tree, self._resident = psutil.Process(pid), [], 0
        self.peak = self.gpu_peak = self._twice = 0
        self._listed = self._walked = -math.inf
        self._gpus = []
        if gpus:
            pynvml.nvmlInit()
            self._gpus = list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
        self._idle = self._on_gpus()

    def sample(self) -> None:
        if (now := time.monotonic()) > self._listed + 1:
            with suppress(psutil.NoSuchProcess):
                self._tree, self._listed = [self._root, *self._root.children(recursive=True)], now
        if (resident := self._total(lambda process: process.memory_info().rss)) > self._resident:
            if now > self._walked + 2:
                self._twice, self._walked = self._total(_shared_with_others), now
            self._resident, self.peak = resident, resident - self._twice
        self.gpu_peak = max(self.gpu_peak, self._on_gpus() - self._idle)

    def _total(self, read: Callable[[psutil.Process], int]) -> int:
        total = 0
        for process in self._tree:
            with suppress(psutil.Error, OSError):  # it has ended
                total += read(process)
        return total

    def _on_gpus(self) -> int:
        return sum(pynvml.nvmlDeviceGetMemoryInfo(gpu).used for gpu in self._gpus)


def _shared_with_others(process: psutil.Process) -> int:
    rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    sizes = {line.split()[0]: line.split()[1] for line in rollup.splitlines()}
    return 1024 * (int(sizes.get("Rss:", 0)) - int(sizes.get("Pss:", 0)))


def watch(command: Sequence[str], folder: Path, steps: str, env: Mapping[str, str], gpus: bool = False) -> Watched:
    """``steps`` is a glob for the file in ``folder`` to which the command adds a line of JSON after each step."""
    ends: list[float] = []
    files: list[Path] = []
    with (folder / "output").open("wb") as output:
        began = time.monotonic()
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=subprocess.STDOUT)
    try:
        memory, size = _Memory(process.pid, gpus), 0
        while True:
            ended = process.poll() is not None
            files = files or list(folder.glob(steps))
            if size != (size := sum(file.stat().st_size for file in files)):
                ends += [time.monotonic() - began] * (_last_step(files) - len(ends))
            if ended:
                break
            memory.sample()
            time.sleep(_TICK)
    finally:
        process.terminate()
        process.wait()
    if process.returncode:
        raise SystemExit(f"{(folder / 'output').read_text(errors='replace')[-4000:]}\nfailed: {' '.join(command)}")
    return Watched(ends, memory.peak / 2**30, memory.gpu_peak / 2**30 if gpus else None)


def _last_step(files: Iterable[Path]) -> int:
    whole_lines = (line for file in files for line in file.read_text().split("\n")[:-1])
    return max((json.loads(line).get("step", 0) for line in whole_lines), default=0)
