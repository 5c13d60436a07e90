"""Plays episodes in vLLM's continuous batch. A turn joins it as soon as its environment has answered."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from tp.device import world
from tp.envs.config import EnvironmentConfig
from tp.envs.pool import Answer, EnvironmentPool, EnvironmentPools
from tp.errors import InputError
from tp.inference.sampler import BatchUpdate, LocalSampler, Response
from tp.rollout.episode import Episode, EpisodeState

_IDLE_SECONDS = 0.01


@dataclass(frozen=True)
class Rollout:
    """Work for a sampler, which gives an episode for each entry."""

    begin: Callable[[Any, LocalSampler], EpisodeState]
    """Is called with an entry, where its episode is played."""
    pools: EnvironmentPools
    concurrency: int
    reproducible: bool
    validation: bool

    def __call__(self, sampler: LocalSampler, entries: Sequence[Any]) -> list[Episode]:
        theirs = dict(sorted(world.exchange({sampler.leader: entries}).items()))
        schedule = _Schedule([entry for some in theirs.values() for entry in some], self, sampler)
        sampler.serve(schedule.advance, validation=self.validation)
        played = (episode for _, episode in sorted(schedule.finished.items()))
        return world.exchange({rank: list(islice(played, len(some))) for rank, some in theirs.items()})[sampler.leader]


class _Schedule:
    """The leader's view of one rollout. An episode in flight waits for its environment, vLLM, or an outside player."""

    def __init__(self, entries: list[Any], rollout: Rollout, sampler: LocalSampler) -> None:
        self._rollout, self._sampler = rollout, sampler
        self._pools = sampler.keep(EnvironmentPools, lambda: rollout.pools)
        self._waiting = deque(enumerate(entries))
        self._live: dict[int, tuple[EpisodeState, EnvironmentPool, float]] = {}
        """Each with its deadline."""
        self._numbers = count()
        self._owners: dict[int, int] = {}
        """The episode of each request that is being sampled."""
        self._replies: dict[int, dict[int, Response | None]] = {}
        """By episode and request. A turn may take several."""
        self._outside: dict[int, Future[str]] = {}
        self.finished: dict[int, Episode] = {}

    def advance(self, responses: Mapping[int, Response]) -> BatchUpdate | None:
        if not (self._live or self._waiting):
            return None
        for number, response in responses.items():
            self._replies[key := self._owners.pop(number)][number] = response
            if None not in self._replies[key].values():
                self._reply(key, [*filter(None, self._replies.pop(key).values())])
        while self._waiting and len(self._live) < self._rollout.concurrency:
            key, entry = self._waiting.popleft()
            state = self._rollout.begin(entry, self._sampler)
            pool = self._pools.open(state.config)
            self._live[key] = state, pool, time.monotonic() + state.config.timeout_seconds
            pool.start(key, state.task)
        update = BatchUpdate()
        for key, answer in sorted(self._answers().items()):
            self._withdraw(key, update)
            state, pool, _ = self._live[key]
            if isinstance(result := state.observe(answer), Episode):
                self.finished[key] = result
                pool.end(key)
                del self._live[key]
            elif isinstance(result, Future):
                self._outside[key] = result
            else:
                requests = {next(self._numbers): request for request in result}
                self._replies[key] = dict.fromkeys(requests)
                self._owners |= dict.fromkeys(requests, key)
                update.adds.update(requests)
        return update

    def _reply(self, key: int, responses: list[Response]) -> None:
        state, pool, _ = self._live[key]
        pool.send(key, state.reply(responses))

    def _withdraw(self, key: int, update: BatchUpdate) -> None:
        """An episode whose time is up may still be waiting for a reply."""
        if future := self._outside.pop(key, None):
            future.cancel()
        for number in self._replies.pop(key, ()):
            if self._owners.pop(number, None) is not None:
                update.aborts.append(number)

    def _answers(self) -> dict[int, Answer]:
        answers: dict[int, Answer] = {}
        for key in [key for key, future in self._outside.items() if future.done()]:
            try:
                text = self._outside.pop(key).result()
            except InputError as error:
                answers[key] = str(error)
            else:
                self._reply(key, [Response([], [], text, truncated=False)])
        answers |= self._pools.poll(0 if self._owners else _IDLE_SECONDS)
        while self._rollout.reproducible and self._pools.busy:
            self._sampler.clock.beat()
            answers |= self._pools.poll(_IDLE_SECONDS)
        now = time.monotonic()
        return answers | {key: _late(state.config) for key, (state, _, end) in self._live.items() if end <= now}


def _late(config: EnvironmentConfig) -> str:
    return f"did not end within environment.timeout_seconds ({config.timeout_seconds:g})"
