"""What the lab's earlier runs measured, against what the model of a step gives for them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from tp.errors import InputError
from tp.plan.choice import Choice
from tp.plan.memory import MemoryModel
from tp.plan.rates import Rates
from tp.plan.step_time import StepTime, step_time
from tp.runs.forecast import RunForecast, StepSize
from tp.runs.metrics import Row, read_metrics
from tp.runs.run import Run
from tp.runs.store import RunStore

_SAMPLING_PHASES = ("perf/sample_s", "perf/score_s", "perf/weights_s")
_TIMED = ("perf/step_s", "perf/validation_s")


@dataclass(frozen=True)
class MeasuredRun:
    run: Run
    size: StepSize
    """With the length that its responses had."""
    prompts: str
    steps: int
    step_seconds: float
    sampling_seconds: float
    start_seconds: float | None
    """All that was neither a step nor a validation. Only a run that completed in one attempt tells."""

    def correct(self, time: StepTime, planned: MemoryModel, rates_on: Callable[[int], Rates]) -> StepTime:
        """Scales each phase by what this run measured over what was modelled. ``rates_on`` takes a node's ranks."""
        launch = self.run.launch
        assert launch.plan
        samplers = launch.inputs["profile"].get("samplers", 0)
        hardware = replace(
            planned.hardware, devices=launch.devices - samplers, samplers=samplers, per_node=launch.devices_per_node
        )
        choice = Choice(**launch.plan["choice"])
        modelled = step_time(replace(planned, hardware=hardware), choice, self.size, rates_on(launch.devices_per_node))
        if modelled.overlaps or not (modelled.sampling and self.sampling_seconds):  # its phases were not timed apart
            sampling = training = self.step_seconds / modelled.seconds
        else:
            sampling = self.sampling_seconds / modelled.sampling
            training = (self.step_seconds - self.sampling_seconds) / modelled.training
        return replace(time, sampling=time.sampling * sampling, training=time.training * training)


class LikeRuns:
    """It reads the lab's runs once, so the variants of a sweep share that."""

    def __init__(self, store: RunStore) -> None:
        self._store = store
        self._measured: dict[Run, MeasuredRun | None] = {}

    def nearest(self, likeness: str, prompts: str, profile: str) -> MeasuredRun | None:
        """The newest of those on the same prompts, and then of the same size, that has timed a step."""
        like = [(run, own) for run, own in reversed(self._forecast_runs) if own.likeness == likeness]
        like.sort(key=lambda pair: (pair[1].prompts != prompts, pair[0].launch.profile != profile))
        for run, _ in like:
            if run not in self._measured:
                self._measured[run] = _measure(run)
            if self._measured[run]:
                return self._measured[run]
        return None

    @cached_property
    def _forecast_runs(self) -> list[tuple[Run, RunForecast]]:
        found = []
        for run in self._store.runs():
            with suppress(InputError, OSError, IndexError):  # a damaged run calibrates nothing
                if run.launch.forecast and run.launch.plan:
                    found.append((run, run.launch.forecast))
        return found


def timed_steps(run: Run, rows: list[Row]) -> list[Row]:
    """Those of its last launch, without the first of each attempt, which warms up."""
    last_launch = len(run.record.launches) - 1
    firsts = [(one.checkpoint or 0) + 1 for one in run.history().attempts if one.launch == last_launch]
    timed = [row for row in rows if row.get("perf/step_s") and firsts and row["step"] >= min(firsts)]
    return [row for row in timed if row["step"] not in firsts]


def _measure(run: Run) -> MeasuredRun | None:
    forecast = run.launch.forecast
    try:
        rows = read_metrics(run.dir)
        steps = timed_steps(run, rows)
    except (InputError, OSError):
        return None
    if not (steps and forecast):
        return None
    lengths = [length for row in steps if (length := row.get("train/response_length"))]
    return MeasuredRun(
        run=run,
        size=forecast.step.but(response_tokens=fmean(lengths)) if lengths else forecast.step,
        prompts=forecast.prompts,
        steps=len(steps),
        step_seconds=fmean(row["perf/step_s"] for row in steps),
        sampling_seconds=fmean(sum(row.get(phase) or 0 for phase in _SAMPLING_PHASES) for row in steps),
        start_seconds=_start_seconds(run, rows),
    )


def _start_seconds(run: Run, rows: list[Row]) -> float | None:
    first, *later = run.history().attempts
    if later or first.outcome != "completed" or first.ended is None:
        return None
    return max(0.0, first.ended - first.started - sum(row.get(name) or 0 for row in rows for name in _TIMED))
