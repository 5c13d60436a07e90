"""Signs in a run's metrics that it is going wrong."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from tp.runs.records import Alert

_SHORTEST_WINDOW, _LONGEST_WINDOW = 5, 50
_MOST_WINDOWS = 20
"""Earlier ones, with which the latest is compared."""
_ERRORS = 4.0
"""Standard errors by which a mean must have moved. Each step asks again, so the usual two would cry wolf."""
_DOUBT_OF_FEW = 10
_SOLVED = 0.9


@dataclass(frozen=True)
class _Window:
    first: int
    last: int
    values: list[float]
    noise: float
    """The variance of a single value."""

    @property
    def mean(self) -> float:
        return fmean(self.values)

    @property
    def squared_error(self) -> float:
        return self.noise / len(self.values)

    def is_above(self, other: "_Window", by: float, errors: float = _ERRORS) -> bool:
        """By that much, and by more than noise explains."""
        rise = self.mean - other.mean
        return rise > by and rise > errors * math.sqrt(self.squared_error + other.squared_error)


@dataclass
class _Series:
    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    _squared_differences: float = 0.0

    def add(self, step: int, value: float) -> None:
        difference = value - 2 * self.values[-1] + self.values[-2] if len(self.values) > 1 else 0
        self._squared_differences += difference * difference
        self.steps.append(step)
        self.values.append(value)

    @property
    def _noise(self) -> float:
        """It goes by second differences, so that a trend does not count. Few of them tell little."""
        count = max(1, len(self.values) - 2)
        return self._squared_differences / 6 / count * (1 + _DOUBT_OF_FEW / count)

    def windows(self) -> list[_Window]:
        """Some that end before the latest begins, and then the latest. Empty until there are two."""
        size = min(max(len(self.values) // 5, _SHORTEST_WINDOW), _LONGEST_WINDOW)
        latest = len(self.values) - size
        if latest < size:
            return []
        stride = 1 + latest // _MOST_WINDOWS
        starts = (*range(0, latest - size + 1, stride), latest)
        return [
            _Window(self.steps[at], self.steps[at + size - 1], self.values[at : at + size], self._noise)
            for at in starts
        ]

    def beside(self, window: _Window) -> _Window | None:
        """Its values at the same steps."""
        values = self.values[bisect_left(self.steps, window.first) : bisect_right(self.steps, window.last)]
        return _Window(window.first, window.last, values, self._noise) if len(values) > 1 else None


class Health:
    """Give it each step's metrics, in order."""

    def __init__(self, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        self._series: dict[str, _Series] = defaultdict(_Series)
        self._not_finite: dict[str, int] = {}
        """Those whose latest value is not finite, with the step since which that is so."""
        for row in rows:
            self.add(row["step"], {name: value for name, value in row.items() if name != "step"})

    def add(self, step: int, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            if value is None or (isinstance(value, float) and not math.isfinite(value)):
                self._not_finite.setdefault(name, step)
                continue
            self._not_finite.pop(name, None)
            if isinstance(value, int | float) and name.startswith(("train/", "val/")):
                self._series[name].add(step, value)

    def alerts(self) -> tuple[Alert, ...]:
        """What holds now."""
        checks = (self._finite, self._entropy, self._truncation, self._signal, self._hacking)
        return tuple(alert for check in checks for alert in check())

    def _windows(self, name: str) -> list[_Window]:
        return self._series[name].windows() if name in self._series else []

    def _is_solved(self) -> bool:
        accuracy = self._series.get("train/accuracy")
        return accuracy is not None and fmean(accuracy.values[-_SHORTEST_WINDOW:]) >= _SOLVED

    def _finite(self) -> Iterator[Alert]:
        if not self._not_finite:
            return
        first, *others = self._not_finite
        more = f", nor have {len(others)} other metric(s)" if others else ""
        yield Alert(
            kind="not_finite",
            finding=f"{first} has had no finite value since step {self._not_finite[first]}{more}",
            advice="lower the learning rate, or look for a division by zero in a reward, loss or metric of your own",
        )

    def _entropy(self) -> Iterator[Alert]:
        """In SFT, and on a task that is solved, a low entropy is the aim."""
        windows = self._windows("train/entropy")
        if not windows or "train/reward" not in self._series or self._is_solved():
            return
        first, latest = windows[0], windows[-1]
        if latest.mean < min(0.1, 0.1 * first.mean):
            yield Alert(
                kind="entropy_collapse",
                finding=f"entropy has collapsed: train/entropy {_change(first, latest)}",
                advice="lower the learning rate, or raise loss_fn.ratio_clip_max or loss_fn.entropy_coef",
            )

    def _truncation(self) -> Iterator[Alert]:
        if not (windows := self._windows("train/truncated")):
            return
        *earlier, latest = windows
        lowest = min(earlier, key=lambda window: window.mean)
        if latest.is_above(lowest, by=0.15):
            yield Alert(
                kind="truncation",
                finding=f"more and more replies are truncated: train/truncated {_change(lowest, latest)}",
                advice="read them with `tp job samples RUN --where truncated=true`; "
                "then raise the length limit, or penalise length with reward_shaping",
            )

    def _signal(self) -> Iterator[Alert]:
        series = self._series.get("train/all_equal_groups", _Series())
        recent = series.values[-_SHORTEST_WINDOW:]
        if len(recent) < _SHORTEST_WINDOW or min(recent) < 1:
            return
        steps = f"steps {series.steps[-_SHORTEST_WINDOW]} to {series.steps[-1]}"
        solved = "all count as correct, so check that the reward can fail; if the prompts are solved, take harder ones"
        unsolved = "check the reward with `tp score`, take easier prompts, or raise num_generations_per_prompt"
        yield Alert(
            kind="no_signal",
            finding=f"no group has signal: in {steps} the responses to each prompt all earned the same",
            advice=solved if self._is_solved() else unsolved,
        )

    def _hacking(self) -> Iterator[Alert]:
        """For the run and for each of its tasks, in training and in validation. One finding is enough."""
        for name in [name for name in self._series if name.endswith("/accuracy")]:
            if not (windows := self._windows(name)):
                continue
            *earlier, latest = windows
            best = max(earlier, key=lambda window: window.mean)
            if not best.is_above(latest, by=min(0.1, 0.5 * best.mean)):
                continue
            for reward, before, now in self._rewards(name.removesuffix("accuracy"), best, latest):
                if now.is_above(before, by=0, errors=2):  # the fall is already beyond doubt
                    key = "reward" + reward.partition("/reward")[2]
                    yield Alert(
                        kind="reward_hacking",
                        finding=f"a reward rises while correctness falls: {reward} {_change(before, now)}, "
                        f"and {name} from {best.mean:.3g} to {latest.mean:.3g}",
                        advice=f"see what earns it with `tp job samples RUN --where correct=false --sort {key}`; "
                        "then mend that reward, or lower its weight",
                    )
                    return

    def _rewards(self, prefix: str, earlier: _Window, latest: _Window) -> Iterator[tuple[str, _Window, _Window]]:
        """Each part, and then the total, at the steps of those two windows."""
        parts = [name for name in self._series if name.startswith(f"{prefix}reward/")]
        for name in (*parts, f"{prefix}reward"):
            series = self._series.get(name, _Series())
            before, now = series.beside(earlier), series.beside(latest)
            if before and now:
                yield name, before, now


def _change(earlier: _Window, latest: _Window) -> str:
    return (
        f"went from {earlier.mean:.3g} (steps {earlier.first} to {earlier.last}) "
        f"to {latest.mean:.3g} (steps {latest.first} to {latest.last})"
    )
