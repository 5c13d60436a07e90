"""What a step is expected to take: its lengths, its time, and the like run that corrects that."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import fmean

from xxhash import xxh3_64_hexdigest

from tp.cluster.gpus import visible_gpus
from tp.cluster.profiles import Profile
from tp.inspection.inspector import DataSize
from tp.launch.calibration import LikeRuns, MeasuredRun
from tp.launch.fit import Fit
from tp.loop.method import MethodConfig
from tp.plan.rates import Rates, card_in, cpu_rates, gpu_rates
from tp.plan.search import Plan
from tp.plan.step_time import StepTime, step_time
from tp.rl.config import RLConfig
from tp.runs.forecast import StepSize

_UNCALIBRATED, _FROM_ANOTHER_SIZE, _CALIBRATED = 1.7, 1.5, 1.25
"""The factor between the expected time and each end of its range."""
_PROMPT_SHARE = 0.1
"""Of the longest sequence, where no prompt can be read here."""


@dataclass(frozen=True)
class StepForecast:
    fit: Fit
    plan: Plan
    method: MethodConfig
    data: DataSize | None
    like_runs: LikeRuns
    response_tokens: int | None

    @property
    def rl(self) -> RLConfig | None:
        return self.method if isinstance(self.method, RLConfig) else None

    @cached_property
    def likeness(self) -> str:
        work, profile = self.plan.memory_model.work, self.fit.profile
        models = self.method.requirements().model_names(self.method.policy)
        loop = self.rl and self.rl._loop()
        sampling = loop and (loop.use_dynamic_sampling, loop.async_grpo.enabled, self._has_environment)
        training = (work.precision, work.adapter is not None, work.reference)
        return _digest(self.fit.resolved.recipe.name, models, training, sampling, profile.name, profile.device)

    @cached_property
    def prompts(self) -> str:
        stored, work = self.fit.resolved.stored, self.plan.memory_model.work
        return _digest(stored.get("data"), stored.get("environment"), self.method.policy.tokenizer, work.new_tokens)

    @property
    def _has_environment(self) -> bool:
        return self.rl is not None and any(task.environment for task in self.rl._tasks().values())

    @cached_property
    def like(self) -> MeasuredRun | None:
        return self.like_runs.nearest(self.likeness, self.prompts, self.fit.profile.spec)

    @property
    def _like_length(self) -> float | None:
        return self.like.size.response_tokens if self.like and self.like.prompts == self.prompts else None

    @property
    def doubt(self) -> float:
        if self.like is None or (self.size.new_tokens and not (self.response_tokens or self._like_length)):
            return _UNCALIBRATED
        is_alike = self.like.run.launch.profile == self.fit.profile.spec and self.like.prompts == self.prompts
        return _CALIBRATED if is_alike else _FROM_ANOTHER_SIZE

    @cached_property
    def size(self) -> StepSize:
        work = self.plan.memory_model.work
        measured = fmean(self.data.lengths) if self.data and self.data.lengths else None
        size = StepSize(samples=work.samples, length=work.length, prompt_tokens=measured or work.length / 2)
        size = size.but(common_prefix=self.data.common_prefix if self.data else 0)
        if work.new_tokens is None:
            return size
        prompt = measured or max(1, min(_PROMPT_SHARE * work.length, 256))
        room = max(1, min(work.new_tokens, work.length - prompt))
        loop = self.rl._loop() if self.rl else None
        return size.but(
            group_size=loop.num_generations_per_prompt if loop else 1,
            prompt_tokens=prompt,
            response_tokens=self.response_tokens or self._like_length or room / 2,
            new_tokens=work.new_tokens,
            epochs=self.method._epochs_in_a_step(),
            max_age=loop.max_age if loop else 0,
            overlaps=bool(loop and loop.async_grpo.enabled),
        )

    def time(self, size: StepSize) -> StepTime:
        rates_on = partial(rates_of, self.fit.profile)
        planned = self.plan.memory_model
        time = step_time(planned, self.plan.best.choice, size, rates_on(self.fit.profile.devices_per_node))
        return self.like.correct(time, planned, rates_on) if self.like else time

    def about_speed(self) -> Iterator[str]:
        profile = self.fit.profile
        if like := self.like:
            measured = f"{like.step_seconds:.3g} s a step over {like.steps} step(s) on {like.run.launch.profile}"
            yield f"It is calibrated by the run {like.run.id}, which took {measured}."
            return
        if profile.device == "cpu":
            device = f"{_cores(profile, profile.devices_per_node):.3g} CPU core(s) a rank"
        else:
            device = f"an {card.upper()}" if (card := _card(profile)) else "an H100, since the profile names no card"
        yield f"The speed is a round figure for {device}. A like run of two steps or more would calibrate it."
        if profile.device == "cuda" and self.size.new_tokens:
            yield "It has not been checked on a GPU, and other trainers' published steps took 2 to 5 times as long."
        if self.size.new_tokens:
            yield "Every sample is trained on. Rewards and environments take no time."
        if self.rl and self.rl._loop().use_dynamic_sampling:
            yield "The rollouts that dynamic sampling adds are not in the time of a step."

    def about_lengths(self) -> Iterator[str]:
        size = self.size
        source = "as in the data" if self.data and self.data.lengths else "a guess, with no data or tokenizer at hand"
        yield f"A {'prompt' if size.new_tokens else 'row'} has {size.prompt_tokens:,.0f} tokens, {source}."
        if size.new_tokens:
            guess = "half of its room; give --response-tokens if you know better"
            source = "as given" if self.response_tokens else "as in that run" if self._like_length else guess
            yield f"A response has {size.response_tokens:,.0f} tokens throughout the run, {source}."


def rates_of(profile: Profile, ranks_on_a_node: int) -> Rates:
    return (
        gpu_rates(_card(profile) or "h100") if profile.device == "cuda" else cpu_rates(_cores(profile, ranks_on_a_node))
    )


def _card(profile: Profile) -> str | None:
    here = [gpu.name for gpu in visible_gpus()] if profile.local and not profile.allocated else []
    return card_in(*here, profile.site.gres, profile.site.constraint or "", profile.name)


def _cores(profile: Profile, ranks_on_a_node: int) -> float:
    if profile.local and not profile.allocated:
        return len(os.sched_getaffinity(0)) / ranks_on_a_node
    return profile.site.cpus_per_device or 1


def _digest(*parts: object) -> str:
    return xxh3_64_hexdigest(repr(parts).encode())
