"""Where a step's time and memory go."""

import resource
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

import torch

from tp.device import world


class Clock:
    def __init__(self, beat: Callable[[], None] = lambda: None) -> None:
        self.beat = beat
        """Tells the launcher that this rank is alive."""
        self._seconds: dict[str, float] = defaultdict(float)
        self._counts: dict[str, float] = defaultdict(float)
        self._peak = 0

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.beat()
        start = perf_counter()
        with torch.profiler.record_function(name):
            yield
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                # torch's cache keeps a phase's peak. Its own figures would count vLLM's memory while that sleeps.
                free, total = torch.cuda.mem_get_info()
                self.note_memory(total - free)
        self._seconds[name] += perf_counter() - start

    def count(self, name: str, amount: float) -> None:
        self._counts[name] += amount

    def note_memory(self, size: int) -> None:
        """Bytes that this rank held, or one that works for it."""
        self._peak = max(self._peak, size)

    def read(self, *, memory: bool = False) -> dict[str, float]:
        """The ``perf/`` metrics since the last reading: the slowest rank's times, and the sums of the counts.

        With ``memory``, also the most that any rank has held so far.
        """
        greatest = {f"{name}_s": value for name, value in self._seconds.items()}
        if memory:
            greatest["peak_memory_gib"] = self.own_peak_bytes() / 2**30
        everyone = world.gather((greatest, self._counts))
        metrics: dict[str, float] = defaultdict(float)
        for theirs, counts in everyone:
            for name, value in theirs.items():
                metrics[f"perf/{name}"] = max(metrics[f"perf/{name}"], value)
            for name, value in counts.items():
                metrics[f"perf/{name}"] += value
        self._seconds.clear()
        self._counts.clear()
        return dict(metrics)

    def own_peak_bytes(self) -> int:
        """The most that this rank has held so far: all that was in use on its GPU, or what was resident on a CPU."""
        if torch.cuda.is_initialized():
            free, total = torch.cuda.mem_get_info()
            self.note_memory(total - free)
        else:
            self.note_memory(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
        return self._peak

    def peak_memory_gib(self) -> float:
        """The most that any rank has."""
        return max(world.gather(self.own_peak_bytes())) / 2**30
