"""``--profile h200:8..64``: the sizes in a range, each with its forecast and Slurm's expected start."""

import math
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tp.cluster.profiles import Profile, find_profile
from tp.config.schema import NotKnownYet
from tp.errors import InputError
from tp.lab.lab import Experiment
from tp.lab.resolve import resolve
from tp.launch.dispatch import Queueing
from tp.launch.forecast import Forecaster
from tp.launch.preflight import CheckedRun, check_run
from tp.rl.config import RLConfig
from tp.runs.forecast import RunForecast

_RANGE = re.compile(r"(\w[\w.-]*):([0-9]{1,6})\.\.([0-9]{1,6})")
_MOST_SIZES = 8
_POOL_SHARES = (0.25, 0.375, 0.5, 0.625, 0.75)
_TIE = 1.02
"""A larger size must gain more than this to be taken."""
_SOON = 30
"""Seconds within which a start counts as now. Slurm's answer is no more exact."""


@dataclass(frozen=True)
class Size:
    profile: Profile
    checked: CheckedRun | None = None
    forecast: RunForecast | None = None
    wait: float | None = None
    """Seconds until Slurm expects to start it. None where Slurm did not say."""
    obstacle: str = ""

    @property
    def is_tight(self) -> bool:
        """Its memory is a close call."""
        plan = self.checked.fit.plan if self.checked else None
        return plan is not None and plan.verdict != "fits"

    @property
    def layout(self) -> dict[str, int] | None:
        record = self.checked.fit.record if self.checked else None
        return record["layout"] if record else None

    @property
    def finish(self) -> float | None:
        """Seconds from now. After each requeue it waits as long again."""
        if self.forecast is None or self.forecast.hours is None or self.forecast.requeues is None:
            return None
        return (self.wait or 0) * (1 + self.forecast.requeues.expected) + self.forecast.hours.expected * 3600


def is_range(spec: str) -> bool:
    return _RANGE.fullmatch(spec) is not None


def profiles_in(spec: str, experiment: Experiment) -> list[Profile]:
    """Divisors of a node, and whole nodes. Of many, a few that are spread evenly by their ratio."""
    match = _RANGE.fullmatch(spec)
    assert match
    name, fewest, most = match[1], int(match[2]), int(match[3])
    if not 1 <= fewest <= most:
        raise InputError(f"--profile {spec}: a range goes from at least 1 upwards, as in {name}:8..64")
    root = experiment.lab.root
    node = find_profile(name, root).site.devices_per_node
    within_node = [
        count for count in range(fewest, min(most, node) + 1) if node % count == 0 or count in (fewest, most)
    ]
    counts = within_node + [count for count in range(2 * node, most + 1, node) if count >= fewest]
    if not counts:
        raise InputError(f"--profile {spec}: a job on several nodes takes them whole, {node} devices each; widen it")
    if len(counts) > _MOST_SIZES:
        doublings = [count for count in counts if math.log2(count / node).is_integer()]
        counts = sorted({counts[0], *doublings, counts[-1]})
    profiles = [find_profile(f"{name}:{counts[0]}", root)]
    for count in counts[1:]:
        with suppress(InputError):  # this machine has fewer GPUs
            profiles.append(find_profile(f"{name}:{count}", root))
    return profiles


@dataclass(frozen=True)
class Sizing:
    experiment: Experiment
    overrides: Sequence[str]
    queueing: Queueing
    forecaster: Forecaster
    validate: bool = True

    def compare(self, profiles: Sequence[Profile]) -> list[Size]:
        """A config that needs a rollout pool gets the best split of each size."""
        config = resolve(self.experiment, profiles[0], self.overrides, self.validate, checks=False).config
        needs_pool = False
        with suppress(NotKnownYet):
            needs_pool = isinstance(config, RLConfig) and config._loop().async_grpo.enabled
        sizes = [
            self._best_split(one, self.overrides) if needs_pool else self._size(one, self.overrides) for one in profiles
        ]
        if all(size.obstacle for size in sizes):
            raise InputError(sizes[-1].obstacle)
        return [size if size.obstacle else self._with_wait(size) for size in sizes]

    def with_pool(self, size: Size) -> Size | None:
        """What that size would give as an asynchronous run, for an RL method that has no pool yet."""
        config = size.checked.resolved.config if size.checked else None
        if not isinstance(config, RLConfig) or size.profile.samplers:
            return None
        split = self._best_split(size.profile, [*self.overrides, f"{config._loop_key()}.async_grpo.enabled=true"])
        return split if split.forecast else None

    def _size(self, profile: Profile, overrides: Sequence[str]) -> Size:
        profile = profile.with_flags(self.queueing.flags)
        try:
            checked = check_run(self.experiment, profile, overrides, self.validate)
        except InputError as error:
            return Size(profile, obstacle=str(error))
        return Size(profile, checked, self.forecaster.forecast(checked.fit))

    def _best_split(self, whole: Profile, overrides: Sequence[str]) -> Size:
        devices = whole.devices
        unit = whole.devices_per_node if whole.nodes >= 4 else max(1, devices // 8)
        pools = sorted({unit * round(share * devices / unit) for share in _POOL_SHARES} - {0, devices})
        specs = [f"train={whole.name}:{devices - pool},rollout={whole.name}:{pool}" for pool in pools]
        splits = [self._size(find_profile(spec, self.experiment.lab.root), overrides) for spec in specs]
        if not splits:
            return Size(whole, obstacle=f"--profile {whole.spec}: a rollout pool takes two devices at least")
        return min(splits, key=lambda split: (bool(split.obstacle), split.is_tight, _step_seconds(split)))

    def _with_wait(self, size: Size) -> Size:
        if size.profile.local:
            return replace(size, wait=0)
        dispatch = self.queueing.dispatch(self.experiment.lab, size.profile, recipe=self.experiment.recipe)
        folder = dispatch.store.propose(self.experiment.name)
        answer = dispatch.forecast(dispatch.script(folder.name, folder))
        if answer.refusal:
            return replace(size, obstacle=f"Slurm sees no way to start it: {answer.refusal}")
        wait = None if answer.moment is None else answer.moment - time.time()
        return replace(size, wait=0 if wait is not None and wait < _SOON else wait)


def first_to_finish(sizes: Sequence[Size]) -> Size:
    """``sizes`` go upwards, and a near tie goes to the smaller.

    Where the run's length is not known, it is the fastest of those that start first; with no forecast, the largest.
    A size whose memory is a close call, or whose start Slurm has not told, is taken only if there is no other.
    """
    possible = [size for size in sizes if not size.obstacle]
    if not possible:
        raise InputError(
            "\n".join(f"{size.profile.spec}: {size.obstacle.removeprefix('--profile ')}" for size in sizes)
        )
    surest = min((size.is_tight, size.wait is None) for size in possible)
    possible = [size for size in possible if (size.is_tight, size.wait is None) == surest]
    if any(size.finish is None for size in possible):
        soonest = min((size.wait or 0) // _SOON for size in possible)
        possible = [size for size in possible if (size.wait or 0) // _SOON == soonest]
        if not any(size.forecast for size in possible):
            return possible[-1]
    seconds = [size.finish or _step_seconds(size) for size in possible]
    return next(size for size, own in zip(possible, seconds, strict=True) if own <= _TIE * min(seconds))


def _step_seconds(size: Size) -> float:
    return size.forecast.step_seconds.expected if size.forecast else math.inf
