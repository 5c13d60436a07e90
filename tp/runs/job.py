"""What a method is handed on each rank."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Literal, SupportsFloat

from typing_extensions import TypeVar

from tp.config.schema import Context
from tp.errors import JobError
from tp.runs.log import say
from tp.runs.metrics import MetricsWriter
from tp.runs.records import Progress
from tp.runs.run import AttemptFolder, Run
from tp.runs.time_limit import TimeLimit

_Config = TypeVar("_Config", default=Any, covariant=True)
Listener = Callable[[int, Mapping[str, float | None], Progress], None]
"""Called on rank 0 with the step and the metrics that were just logged."""


@dataclass(frozen=True, kw_only=True)
class Job(Generic[_Config]):
    """A rank's view of its run. Every rank may call every method; only rank 0 writes.

    Outside a launch, ``Job(config=config, context=Context(folder, folder), dir=folder)`` is a whole job of one CPU
    rank. To ask such a job to stop, give it ``attempt=AttemptFolder(folder)`` and call ``raise_flag("halt")`` on that.
    """

    config: _Config
    """An instance of the recipe's schema."""
    context: Context
    dir: Path
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    samplers: int = 0
    """The ranks of a separate rollout pool. They come after ``world_size``, and do not run the method."""
    device: Literal["cuda", "cpu"] = "cpu"
    init_from: Path | None = None
    """A checkpoint whose weights replace the model's, when the run has no checkpoint of its own yet."""
    rehearsal: bool = False
    """Whether this is `tp rehearse`, whose model is random and whose results nobody keeps."""
    stand_ins: Mapping[str, Path] = field(default_factory=dict)
    """In a rehearsal, the small model that takes the place of each other model, by role."""
    trace: bool = False
    attempt: AttemptFolder | None = None
    pulse: Path | None = None
    listeners: Sequence[Listener] = ()

    @cached_property
    def _writer(self) -> MetricsWriter:
        self.dir.mkdir(parents=True, exist_ok=True)
        return MetricsWriter(self.dir)

    def log(self, step: int, metrics: Mapping[str, SupportsFloat | None]) -> None:
        """Several calls for one step merge. A ``train/loss`` that is not finite ends the job."""
        self.beat()
        if self.rank == 0:
            self._writer.log(step, metrics)
            progress = self._writer.progress
            for listener in self.listeners:
                listener(step, {name: progress.latest[name] for name in metrics}, progress)
        loss = metrics.get("train/loss")
        if loss is not None and not math.isfinite(loss):
            raise JobError(f"the loss is {float(loss)} at step {step}; lower the learning rate, or check the data")

    def log_samples(self, step: int, samples: Iterable[Mapping[str, Any]]) -> None:
        """Give ``split``, ``prompt``, ``completion`` and ``reward``. `tp job samples` sorts and filters by any key."""
        if self.rank == 0:
            self._writer.log_samples(step, samples)

    def _log_compressed_samples(self, step: int, samples: Iterable[Mapping[str, Any]]) -> None:
        if self.rank == 0:
            self._writer.log_samples(step, samples, compressed=True)

    def rewind(self, step: int) -> None:
        """Forgets metrics and samples after ``step``. Call it at the start: with the step resumed from, or -1."""
        if self.rank == 0:
            self._writer.rewind(step)

    def plan_steps(self, total: int) -> None:
        self._time_limit.start_laps()
        if self.rank == 0:
            self._writer.report(total=total)

    def beat(self) -> None:
        """Says that this rank is alive. From the first beat on, silence for the profile's hang_timeout ends the job."""
        if self.pulse:
            self.pulse.touch()

    def stop_requested(self) -> bool:
        """Call it after each step. It is also true where another such step would not end before the time limit.

        Ranks may learn of it at different times. So agree on it, save, and raise `Interrupted`.
        """
        self.beat()
        if self.attempt is None:
            return False
        if self.rank == 0:
            self.attempt.raise_flag("listening")
        if not self._time_limit.another_lap_fits():
            self._halt_for_time()
        return self.attempt.has("halt")

    def _must_stop_at_once(self) -> bool:
        """`tp job stop` leaves time to end the step. A pre-emption or the time limit may not.

        A rehearsal is told to stop from its start, and has to end its step however slow the episodes are.
        """
        if not self.stop_requested() or self.rehearsal:
            return False
        is_launched = (self.dir / "run.json").exists()
        return not (is_launched and Run(self.dir).stop_request.exists())

    @cached_property
    def _time_limit(self) -> TimeLimit:
        """Only rank 0 watches it, whose clock is the supervisor's."""
        return TimeLimit(self.attempt if self.rank == 0 else None)

    def _halt_for_time(self) -> None:
        if self.attempt and not self.attempt.has("halt"):
            say(f"the time limit is {max(0, self._time_limit.left()):.0f} s away, which is too close to go on")
            self.attempt.raise_flag("late")
            self.attempt.raise_flag("halt")

    def _forget_validation(self, step: int) -> None:
        if self.rank == 0:
            self._writer.forget_samples(step, "validation")
