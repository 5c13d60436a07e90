"""Plays episodes in vLLM's continuous batch. A turn joins it as soon as its environment has answered."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Self

from tp.config.schema import Context
from tp.device import world
from tp.envs.config import EnvironmentConfig
from tp.envs.pool import Answer, Pool
from tp.errors import JobError
from tp.extend.environment import Task
from tp.rollout.episode import Episode, Play
from tp.rollout.sampler import Orders, Request, Response, Sampler

_IDLE_SECONDS = 0.1
_PATIENCE = 3
"""Rollouts in a row that may fail altogether, once one has not."""


@dataclass(frozen=True)
class Entry:
    task: Task
    seed: int
    """For sampling. The task has the environment's."""
    ids: list[int] = field(default_factory=list)
    """The task's prompt, for `respond`."""


def respond(sampler: Sampler, entries: Sequence[Entry], *, validation: bool = False) -> list[Episode]:
    """With no environment, an episode is one response to its prompt."""
    requests = [Request(entry.ids, entry.seed) for entry in entries]
    responses = sampler.generate(requests, validation=validation)
    return [
        Episode.of_reply(entry.task.prompt, entry.ids, response, sampler.room(request))
        for entry, request, response in zip(entries, requests, responses, strict=True)
    ]


class Arena:
    """A context manager that owns the environment's processes. Every rank makes the same calls."""

    def __init__(self, config: EnvironmentConfig, context: Context) -> None:
        self._config, self._context = config, context
        self._chances = 1

    def __enter__(self) -> Self:
        environment, options = self._config.load(self._context)
        self._pool = Pool(environment.name, environment.factory, options, self._config.step_timeout_seconds)
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    def play(self, sampler: Sampler, entries: Sequence[Entry], *, validation: bool = False) -> list[Episode]:
        """An episode for each of this rank's entries. Raises `JobError` once the environment only fails."""
        theirs = dict(sorted(world.exchange({sampler.leader: entries}).items()))
        schedule = _Schedule([entry for some in theirs.values() for entry in some], self._config, self._pool, sampler)
        sampler.serve(schedule.advance, validation=validation)
        played = (episode for _, episode in sorted(schedule.finished.items()))
        episodes = world.exchange({rank: list(islice(played, len(some))) for rank, some in theirs.items()})
        self._watch(episodes[sampler.leader])
        return episodes[sampler.leader]

    def _watch(self, episodes: list[Episode]) -> None:
        errors = [episode.reason if episode.end == "error" else None for episode in episodes]
        if everyones := [error for some in world.gather(errors) for error in some]:
            self._chances = _PATIENCE if None in everyones else self._chances - 1
        if not self._chances:
            raise JobError(
                f"the environment {self._config.name} failed in all {len(everyones)} episodes: {everyones[0]}"
            )


class _Schedule:
    """The leader's view of one rollout. Each episode is waiting, with its environment, being sampled, or finished."""

    def __init__(self, entries: list[Entry], config: EnvironmentConfig, pool: Pool, sampler: Sampler) -> None:
        self._config, self._pool, self._sampler = config, pool, sampler
        self._waiting = deque(enumerate(entries))
        self._live: dict[int, Play] = {}
        self._deadlines: dict[int, float] = {}
        """Of those, the earliest first."""
        self._sampling: set[int] = set()
        self.finished: dict[int, Episode] = {}

    def advance(self, responses: Mapping[int, Response]) -> Orders | None:
        if not (self._live or self._waiting):
            return None
        for key, response in responses.items():
            self._sampling.remove(key)
            self._pool.send(key, self._live[key].reply(response))
        while self._waiting and len(self._live) < self._config.concurrency:
            key, entry = self._waiting.popleft()
            self._live[key] = Play(entry.task, entry.seed, self._config, self._sampler)
            self._deadlines[key] = time.monotonic() + self._config.timeout_seconds
            self._pool.start(key, entry.task)
        orders = Orders()
        for key, answer in sorted(self._answers().items()):
            if key in self._sampling:
                self._sampling.remove(key)
                orders.aborts.append(key)
            if isinstance(result := self._live[key].observe(answer), Episode):
                self.finished[key] = result
                self._pool.end(key)
                del self._live[key], self._deadlines[key]
            else:
                self._sampling.add(key)
                orders.adds[key] = result
        return orders

    def _answers(self) -> dict[int, Answer]:
        answers = self._pool.poll(0 if self._sampling else _IDLE_SECONDS)
        while self._config.reproducible and self._pool.busy:
            self._sampler.clock.beat()
            answers |= self._pool.poll(_IDLE_SECONDS)
        for key, deadline in self._deadlines.items():
            if deadline > time.monotonic():
                break
            answers[key] = f"did not end within environment.timeout_seconds ({self._config.timeout_seconds:g})"
        return answers
