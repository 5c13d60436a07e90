"""What is logged of a run's speed, and the trace of a few steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean

import torch

from tp.device import world
from tp.device.clock import Clock
from tp.inference.letters import Usage
from tp.runs.job import Job

_TRACED = range(2, 5)
"""Counted from the start of an attempt, whose first step warms up."""


@dataclass
class PerformanceMetrics:
    job: Job
    clock: Clock
    predicted_gib: float
    peak_rate: float
    """FLOP/s of one of the trainer's devices."""
    _steps: int = 0

    @contextmanager
    def step(self) -> Iterator[None]:
        self._steps += 1
        if not (self.job.trace and self.job.rank == 0 and self._steps in _TRACED):
            with self.clock.phase("step"):
                yield
            return
        with torch.profiler.profile() as profiler, self.clock.phase("step"):
            yield
        self.clock.beat()
        (folder := self.job.dir / "traces").mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(folder / f"trace_{self._steps - _TRACED.start + 1}.json.gz"))

    def read(self, engines: Sequence[Usage] = ()) -> dict[str, float]:
        """The ``perf/`` metrics of the step that has just ended."""
        self.clock.count("peak_rate", self.peak_rate)
        for engine in engines:
            self.clock.note_memory(engine.peak_bytes)
        perf = {name.removeprefix("perf/"): value for name, value in self.clock.read(memory=True).items()}
        step = perf["step_s"]
        flops = perf.pop("flops", 0)
        all_devices_rate = perf.pop("peak_rate")
        perf["predicted_memory_gib"] = self.predicted_gib
        perf["tokens_per_s_per_device"] = perf.get("tokens", 0) / step / (world.size() + self.job.samplers)
        if "train_s" in perf:
            perf["mfu"] = flops / perf["train_s"] / all_devices_rate
        perf["trainer_idle"] = max(0, 1 - sum(perf.get(f"{one}_s", 0) for one in ("train", "logprobs")) / step)
        busy_shares = []
        for number, engine in enumerate(engines):
            # A pool counts from one batch to the next, which can be longer than the step.
            whole = max(engine.open_seconds, step)
            busy_shares.append(engine.busy_seconds / whole)
            rollout = whole if self.job.samplers else engine.open_seconds
            perf[f"engine_{number}/occupancy"] = engine.busy_seconds / rollout
            perf[f"engine_{number}/requests"] = engine.request_seconds / rollout
        if engines:
            perf["sampler_idle"] = 1 - fmean(busy_shares)
        return {f"perf/{name}": value for name, value in perf.items()}
