"""Scores groups of completions with all of a run's rewards."""

import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Self

from tp.config.schema import Context
from tp.errors import InputError, JobError
from tp.extend.reward import Completion
from tp.process.cores import own_cores
from tp.process.futures import all_of, then
from tp.rewards.config import RewardConfig, ScoringConfig
from tp.rewards.model import ONLY_IN_TRAINING
from tp.rewards.pool import RewardPool
from tp.rewards.worker import Outcome, Spec

_MOST_WORKERS = 8
Result = float | str | None
"""A reward's value, why it has failed, or None where it does not apply."""


@dataclass(frozen=True)
class Score:
    total: float
    """The weighted sum."""
    parts: dict[str, float]
    """Each reward's own value, before its weight. One that failed gives 0, and one that does not apply is absent."""
    error: str | None = None
    """Why a reward failed. A wrong answer is not an error."""
    left_out: bool = False
    """The total is not known, and must not be trained on or averaged."""


def reward_failures(scores: Sequence[Score]) -> dict[str, list[str | None]]:
    """Each score's error or None, under the log's words for what became of its completion."""
    return {
        "completions made a reward fail, and are left out": [one.error if one.left_out else None for one in scores],
        "completions made a reward fail, which counts as 0": [None if one.left_out else one.error for one in scores],
    }


def _part_name(name: str, taken: Collection[str]) -> str:
    """Entries of one reward, such as two formats, are logged as format and format_2."""
    return next(one for one in (name, *(f"{name}_{i + 2}" for i in range(len(taken)))) if one not in taken)


def by_part_name(rewards: Sequence[RewardConfig], context: Context) -> dict[str, RewardConfig]:
    """Under the names that their values have in a score and in the metrics."""
    named: dict[str, RewardConfig] = {}
    for entry in sorted(rewards, key=lambda entry: entry.is_model):  # so a `Scorer` of the others names them alike
        named[_part_name(entry.label or entry.find(context)[0].name, named)] = entry
    return named


def leaves_out(entry: RewardConfig, config: ScoringConfig) -> bool:
    """When the reward fails. One of weight 0 is only logged, so the total is known without it."""
    return (entry.on_error or config.on_error) == "leave_out" and entry.weight != 0


@dataclass
class _Part:
    name: str
    weight: float
    pool: RewardPool
    leaves_out: bool
    traceback_shown: bool = False
    succeeded: bool = False
    errors_in_a_row: int = 0
    last_error: str = ""

    def submit(self, groups: Sequence[Sequence[Completion]]) -> Future[list[Result]]:
        """A value or an error for each completion."""
        whole = self.pool.spec.group
        tasks = [list(group) for group in groups if group] if whole else [[one] for group in groups for one in group]

        def by_completion(outcomes: list[Outcome]) -> list[Result]:
            results: list[Result] = []
            for task, outcome in zip(tasks, outcomes, strict=True):
                results += [outcome] * len(task) if isinstance(outcome, str) else outcome
            return results

        return then(all_of([self.pool.submit(task) for task in tasks]), by_completion)

    def count_errors(self, results: Sequence[Result]) -> None:
        errors = [result for result in results if isinstance(result, str)]
        if len(errors) < len(results):
            self.succeeded, self.errors_in_a_row = True, 0
        elif errors:
            self.errors_in_a_row += len(errors)
            self.last_error = errors[0]

    def broken(self) -> JobError:
        count = self.errors_in_a_row
        return JobError(f"the reward {self.name} failed on all of the last {count} completion(s): {self.last_error}")


class Scorer:
    """A context manager that owns the worker processes. Any thread may use it."""

    def __init__(
        self,
        rewards: Sequence[RewardConfig],
        config: ScoringConfig,
        context: Context,
        show_traceback: Callable[[str, str], None] | None = None,
    ) -> None:
        """``show_traceback`` gets a reward's name and its first traceback."""
        self._show_traceback = show_traceback
        self._rewards = rewards
        self._config = config
        self._context = context
        self._parts: list[_Part] = []
        self._counting = threading.Lock()

    def __enter__(self) -> Self:
        if any(entry.is_model for entry in self._rewards):
            raise InputError(f"{ONLY_IN_TRAINING}; choose another reward here")
        size = self._config.num_workers or min(own_cores(), _MOST_WORKERS)
        with ExitStack() as pools:
            for entry in self._rewards:
                reward, options = entry.load(self._context)
                entry.require_runnable(self._context)
                seconds = entry.timeout_seconds or self._config.timeout_seconds or reward.timeout_seconds
                name = _part_name(entry.label or reward.name, [part.name for part in self._parts])
                pool = RewardPool(
                    name, Spec(reward.function, options, reward.group, seconds), size, self._config.concurrency
                )
                pools.callback(pool.close)
                self._parts.append(_Part(name, entry.weight, pool, leaves_out(entry, self._config)))
            for part in self._parts:
                part.pool.wait_until_loaded()
            self._pools = pools.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._pools.close()
        parts = self._parts
        self._parts = []
        for part in parts:  # a run too short to reach the limit on errors has failed all the same
            if kind is None and part.errors_in_a_row and not part.succeeded:
                raise part.broken()

    def score(self, groups: Sequence[Sequence[Completion]]) -> list[list[Score]]:
        """Raises `JobError` once a reward does nothing but fail."""
        return self.submit(groups).result()

    def submit(self, groups: Sequence[Sequence[Completion]], batch: int = 0) -> Future[list[list[Score]]]:
        """As `score`, beside whatever else is being scored.

        Where the groups are only part of a batch, ``batch`` is its size in completions. A few bad rows then end no run.
        """
        if not self._parts:
            raise RuntimeError("a Scorer works only inside its `with` block")
        columns = all_of([part.submit(groups) for part in self._parts])
        return then(columns, partial(self._scores, groups, batch))

    def _scores(
        self, groups: Sequence[Sequence[Completion]], batch: int, columns: Sequence[Sequence[Result]]
    ) -> list[list[Score]]:
        with self._counting:
            for part, results in zip(self._parts, columns, strict=True):
                part.count_errors(results)
                if self._show_traceback and part.pool.first_traceback and not part.traceback_shown:
                    part.traceback_shown = True
                    self._show_traceback(part.name, part.pool.first_traceback)
            for part in self._parts:
                if part.errors_in_a_row >= max(self._config.max_errors_in_a_row, batch):
                    raise part.broken()
        scores = (self._combine(results) for results in zip(*columns, strict=True))
        return [list(islice(scores, len(group))) for group in groups]

    def _combine(self, results: Sequence[Result]) -> Score:
        paired = list(zip(self._parts, results, strict=True))
        values = {
            part.name: 0.0 if isinstance(result, str) else result for part, result in paired if result is not None
        }
        errors = [f"{part.name}: {result}" for part, result in paired if isinstance(result, str)]
        total = sum(part.weight * values.get(part.name, 0.0) for part in self._parts)
        left_out = any(part.leaves_out and isinstance(result, str) for part, result in paired)
        return Score(total, values, "; ".join(errors) or None, left_out)
