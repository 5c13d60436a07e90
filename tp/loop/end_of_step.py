"""What follows a step: validation, a checkpoint and stopping, in an order that loses no step to the time limit."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NoReturn

from tp.device import world
from tp.device.clock import Clock
from tp.errors import Interrupted
from tp.inference.sampler import RolloutPaused
from tp.loop.config import LoopConfig
from tp.loop.saving import SaveData, Saver
from tp.runs.checkpoints import Checkpoint
from tp.runs.job import Job
from tp.runs.time_limit import Work


@dataclass
class EndOfStep:
    """Every rank makes the same calls."""

    job: Job
    loop: LoopConfig
    saver: Saver
    clock: Clock
    validation: Callable[[], dict[str, float]] | None
    steps_in_validation: float
    """How many steps' time a validation is taken to need, until one has been timed."""
    pausing: Callable[[], AbstractContextManager[None]] = nullcontext
    """Within it, sampling raises `RolloutPaused` when the job is told to stop."""
    _metrics: dict[str, float] = field(default_factory=dict)
    """Of the last step, by which a checkpoint of its weights is ranked."""
    _saved_step: int | None = None

    def begin(self, step: int, resumed: Checkpoint | None) -> None:
        """Before the first step of an attempt."""
        self._saved_step = resumed.step if resumed else None
        if self.validation is None:
            return
        if resumed is None and self.loop.val_at_start:
            self._metrics = self._validate(step)
        elif resumed and resumed.state.get("validation_due"):
            self.job._forget_validation(step)
            self.saver.add_metrics(step, self._validate(step))

    def conclude(self, step: int, metrics: dict[str, float], save_data: SaveData, *, last: bool) -> None:
        """Raises `Interrupted` once the step is saved, where the job is told to stop or has no time to go on."""
        saving, saved = self.saver.config, False
        self.saver.check()
        if self._validates(step, last):
            guess = self.steps_in_validation * self.job._time_limit.longest("step")
            if saving.enabled and self._at_risk("validation", guess):
                self._save(step, metrics, save_data, background=False, validation_due=True)
                saved = True
                self._stop_unless_fits("validation")
            try:
                with nullcontext() if saved else self.pausing():
                    metrics = metrics | self._validate(step)
            except RolloutPaused:
                self._save(step, metrics, save_data, background=False, validation_due=True)
                raise Interrupted from None
            if saved:
                self.saver.add_metrics(step, metrics)
        self._metrics = metrics
        urgent = last or self._at_risk("step")
        if saving.enabled and not saved and (urgent or step % saving.save_period == 0):
            self._save(step, metrics, save_data, background=saving.in_background and not urgent)
        if urgent and not last:
            if saving.enabled:  # or else stopping early would gain nothing
                self._stop_unless_fits("step")
            if world.anyone(self.job.stop_requested()):
                raise Interrupted

    def interrupt(self, step: int, save_data: SaveData) -> NoReturn:
        """In the middle of the rollout after that step. Its checkpoint gets the responses that are half written."""
        if self._saved_step == step:
            self.saver.amend(step, save_data)
        else:
            self.saver.save(step, self._metrics, save_data, background=False)
        raise Interrupted

    def _validates(self, step: int, last: bool) -> bool:
        periodic = self.loop.val_period > 0 and step % self.loop.val_period == 0
        return self.validation is not None and (periodic or (last and self.loop.val_at_end))

    def _validate(self, step: int) -> dict[str, float]:
        assert self.validation is not None
        with self.job._time_limit.timing("validation"):
            metrics = self.validation()
        self.job.log(step, metrics)
        return metrics

    def _save(self, step: int, metrics: dict[str, float], save_data: SaveData, **how: bool) -> None:
        with self.clock.phase("save"):
            self.saver.save(step, metrics, save_data, **how)
        self._saved_step = step
        self.job.log(step, self.clock.read())

    def _at_risk(self, work: Work, guess: float = 0.0) -> bool:
        """Whether the job might end before that work does."""
        return world.anyone(self.job.stop_requested() or not self.job._time_limit.is_safe(work, guess))

    def _stop_unless_fits(self, work: Work) -> None:
        fits = self.job._time_limit.fits(work)
        if not fits:
            self.job._halt_for_time()
        if world.anyone(not fits):
            raise Interrupted
