"""What a run will cost: steps, time, requeues and disk, each as a range."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tp.cluster.durations import in_words, parse_duration, warning_lead
from tp.config.schema import NotKnownYet
from tp.errors import InputError
from tp.inspection.inspector import DataSize, Inspector
from tp.inspection.steps import ENDLESS, loop_key, steps_of_data
from tp.launch.calibration import LikeRuns
from tp.launch.fit import Fit
from tp.launch.step_forecast import StepForecast, rates_of
from tp.loop.method import MethodConfig
from tp.loop.undeclared import as_method
from tp.plan.search import Plan
from tp.plan.summary import checkpoint_bytes
from tp.plan.workload import GIB
from tp.runs.forecast import Range, RunForecast
from tp.runs.store import RunStore

_WIDEST = 2.99
"""The most that a range's high end is of its low end."""
_NODE_WRITES = 1e9
"""Bytes a second."""
_BYTES_OF_A_KEPT_TOKEN = 1.5


class Forecaster:
    """For the runs of one command. ``response_tokens`` is the mean that the user expects."""

    def __init__(self, store: RunStore, inspector: Inspector, response_tokens: int | None = None) -> None:
        self._like_runs = LikeRuns(store)
        self._inspector = inspector
        self._response_tokens = response_tokens

    def forecast(self, fit: Fit) -> RunForecast | None:
        """None where there is no plan, or a setting is known only on the node."""
        method = as_method(fit.resolved.config)
        self.require_room(fit)
        if fit.plan is None or method is None:
            return None
        try:
            data = self._inspector.data_size(fit.resolved, fit.profile)
        except InputError:  # the checks of a submission say what is wrong with it
            data = None
        step = StepForecast(fit, fit.plan, method, data, self._like_runs, self._response_tokens)
        try:
            return _Forecast(fit, fit.plan, method, data, step).whole()
        except NotKnownYet:
            return None

    def require_room(self, fit: Fit) -> None:
        """For the responses that the user expects."""
        if self._response_tokens is None:
            return
        if as_method(fit.resolved.config) is None:
            raise InputError(f"--response-tokens is for a forecast, and there is none, since {fit.unknown}; drop it")
        if fit.plan is None:
            return
        most = fit.plan.memory_model.work.new_tokens
        if most is None:
            raise InputError(f"--response-tokens: {fit.resolved.recipe.name} samples no responses; drop it")
        if self._response_tokens > most:
            fix = "lower it, or raise policy.max_total_sequence_length and policy.generation.max_new_tokens"
            raise InputError(f"--response-tokens {self._response_tokens}: no response has over {most} tokens; {fix}")


@dataclass(frozen=True)
class _Forecast:
    fit: Fit
    plan: Plan
    method: MethodConfig
    data: DataSize | None
    step: StepForecast

    def whole(self) -> RunForecast:
        step = Range.around(self.step.time(self.step.size).seconds, self.step.doubt)
        steps = self._steps()
        hours, requeues = self._duration(steps) if steps and self._usable_seconds > 0 else (None, None)
        return RunForecast(
            steps=steps,
            step_seconds=step,
            hours=hours,
            device_hours=hours and hours.times(self.fit.profile.devices),
            requeues=requeues,
            disk_gib=steps and self._disk(steps).times(1 / GIB),
            assumptions=(*self.step.about_speed(), *self.step.about_lengths(), *self._about_steps(steps)),
            calibrated_by=self.step.like.run.id if self.step.like else None,
            step=self.step.size,
            likeness=self.step.likeness,
            prompts=self.step.prompts,
        )

    def _steps(self) -> Range | None:
        loop, batch = self.method.requirements().loop, self.method._rows_in_a_step()
        if not (self.data and self.data.rows and batch):
            return Range.around(loop.max_num_steps) if loop.max_num_steps < ENDLESS else None
        most = min(loop.max_num_steps, steps_of_data(loop, self.data.rows, batch))
        if not (self.step.rl and self.step.rl._loop().use_dynamic_sampling):
            return Range.around(most)
        fewest = min(most, steps_of_data(loop, self.data.rows, 2 * batch))
        return Range(low=fewest, expected=round(math.sqrt(fewest * most)), high=most)

    def _validation_seconds(self, steps: float) -> float:
        loop, size = self.method.requirements().loop, self.step.size
        rows = min(self.data.validation_rows, loop.max_val_samples or math.inf) if self.data else 0
        if not rows:
            return 0
        periodic = steps // loop.val_period if loop.val_period else 0
        is_last_periodic = loop.val_period > 0 and steps % loop.val_period == 0
        count = periodic + loop.val_at_start + (loop.val_at_end and not is_last_periodic)
        if size.new_tokens is None:  # a forward pass is a third of a training step
            return count * self.step.time(size).training / 3 * rows / (self.method._rows_in_a_step() or size.samples)
        each = self.step.rl._loop().val_num_generations_per_prompt if self.step.rl else 1
        rollout = size.but(samples=int(rows * each), group_size=each, max_age=0)
        return count * self.step.time(rollout).sampling

    @cached_property
    def _start_seconds(self) -> float:
        """Of one attempt, with its last checkpoint."""
        if self.step.like and self.step.like.start_seconds is not None:
            return self.step.like.start_seconds
        profile = self.fit.profile
        saving = checkpoint_bytes(self.plan) / profile.nodes / _NODE_WRITES * self.method.checkpointing.enabled
        return rates_of(profile, profile.devices_per_node).start + saving

    def _duration(self, steps: Range) -> tuple[Range, Range]:
        """The hours, and the requeues. The ends share one factor, so that two doubts do not multiply."""
        work = steps.expected * self.step.time(self.step.size).seconds + self._validation_seconds(steps.expected)
        doubt = min(self.step.doubt * math.sqrt(steps.high / steps.low), math.sqrt(_WIDEST))
        ends = vars(Range.around(work, doubt))
        requeues = Range(**{end: self._attempts(seconds) - 1 for end, seconds in ends.items()})
        expected = work + (requeues.expected + 1) * self._start_seconds
        return Range.around(expected / 3600, doubt), requeues

    def _attempts(self, seconds: float) -> int:
        return max(1, math.ceil(seconds / self._usable_seconds))

    @property
    def _usable_seconds(self) -> float:
        """Of one attempt."""
        site = self.fit.profile.site
        if self.fit.profile.local or site.time is None:
            return math.inf
        limit = parse_duration(site.time)
        return limit - warning_lead(parse_duration(site.warning), limit) - self._start_seconds

    def _disk(self, steps: Range) -> Range:
        """At its fullest, when a new checkpoint is written beside the best ones and the latest."""
        size, checkpoints = self.step.size, self.fit.kept_bytes
        keeps_all = self.step.rl is not None and self.step.rl._loop().samples_to_log == "all"
        samples = keeps_all * size.samples * (size.prompt_tokens + size.response_tokens) * _BYTES_OF_A_KEPT_TOKEN
        return Range(
            low=checkpoints(steps.low, besides_best=0) + steps.low * samples / self.step.doubt,
            expected=checkpoints(steps.expected, besides_best=1) + steps.expected * samples,
            high=checkpoints(steps.high, besides_best=2) + steps.high * samples * self.step.doubt,
        )

    def _about_steps(self, steps: Range | None) -> Iterator[str]:
        profile, loop = self.fit.profile, self.method.requirements().loop
        key = f"{loop_key(self.fit.resolved.config, loop)}max_num_steps"
        is_counted = self.method.data is None or (self.data and self.data.rows)
        if steps is None:
            cause = "nothing ends the run" if self.method.data is None else "the data's rows cannot be counted here"
            yield f"The number of steps is not known, since {cause}; set {key}."
            return
        if not is_counted:
            yield f"The data lasts for {key}. Its rows cannot be counted here."
        if steps.low < steps.high:
            yield "Dynamic sampling uses up to twice the prompts."
        limit = None if profile.local or not profile.site.time else in_words(parse_duration(profile.site.time))
        attempt = f"and may last {limit}" if limit else "and has no time limit"
        yield f"An attempt takes {in_words(self._start_seconds)} to start and save, {attempt}. Nothing pre-empts it."
        if self._usable_seconds <= 0:
            yield "That leaves no time for a step, so the run may never end; raise --time."
