"""Plays episodes of environments beside an engine. A turn joins vLLM's batch as soon as it is asked for."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count
from typing import Any

from tp.envs.config import EnvironmentConfig
from tp.envs.pool import Answer, EnvironmentPool, EnvironmentPools
from tp.errors import InputError
from tp.inference.letters import Key
from tp.inference.limits import Limits
from tp.inference.players import Moves
from tp.inference.request import Response
from tp.rollout.episode import Episode, EpisodeState

_POLL_SECONDS = 0.01


@dataclass
class _Live:
    key: Key
    state: EpisodeState
    pool: EnvironmentPool
    reproducible: bool
    deadline: float


class EnvironmentPlayer:
    """An episode in flight waits for its environment, vLLM, or an outside player."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pools: EnvironmentPools | None = None
        self._live: dict[int, _Live] = {}
        """By its number in the environment's pool."""
        self._numbers: dict[Key, int] = {}
        self._counter = count()
        self._outside: dict[int, Future[str]] = {}
        self._paused_at: dict[int, float] = {}
        """By stream."""

    @property
    def waits_for_others(self) -> bool:
        return bool(self._live)

    def start(self, key: Key, work: "Rollout", entry: Any) -> None:
        self._pools = self._limits.keep(EnvironmentPools, lambda: work.pools)
        state = work.begin(entry, self._limits)
        pool = self._pools.open(state.config)
        number = self._numbers[key] = next(self._counter)
        self._live[number] = _Live(key, state, pool, work.reproducible, time.monotonic() + state.config.timeout_seconds)
        pool.start(number, state.task)

    def advance(self, replies: Mapping[Key, list[Response]], patience: float) -> Moves:
        moves = Moves()
        if not self._live:
            return moves
        for key, responses in replies.items():
            self._reply(self._numbers[key], responses)
        for number, answer in sorted(self._answers(patience).items()):
            live = self._live[number]
            if isinstance(result := live.state.observe(answer), Episode):
                moves.finished[live.key] = result
                self.drop(live.key)
            elif isinstance(result, Future):
                self._outside[number] = result
            else:
                moves.asks[live.key] = result
        return moves

    def pause(self, stream: int) -> None:
        if any(live.key.stream == stream for live in self._live.values()):
            self._paused_at.setdefault(stream, time.monotonic())

    def resume(self, stream: int) -> None:
        now = time.monotonic()
        paused = now - self._paused_at.pop(stream, now)
        for live in self._live.values():
            if live.key.stream == stream:
                live.deadline += paused

    def drop(self, key: Key) -> None:
        number = self._numbers.pop(key)
        self._live.pop(number).pool.end(number)
        if future := self._outside.pop(number, None):
            future.cancel()

    def _reply(self, number: int, responses: list[Response]) -> None:
        live = self._live[number]
        live.pool.send(number, live.state.reply(responses))

    def _answers(self, patience: float) -> dict[int, Answer]:
        assert self._pools
        answers: dict[int, Answer] = {}
        for number in [number for number, future in self._outside.items() if future.done()]:
            try:
                text = self._outside.pop(number).result()
            except InputError as error:
                answers[number] = str(error)
            else:
                self._reply(number, [Response([], [], text, truncated=False)])
        answers |= self._pools.poll(patience)
        while self._pools.busy and any(live.reproducible for live in self._live.values()):
            self._limits.beat()
            answers |= self._pools.poll(_POLL_SECONDS)
        now = time.monotonic()
        for number, live in self._live.items():
            if live.deadline <= now and live.key.stream not in self._paused_at:
                answers[number] = _late(live.state.config)
        return answers


@dataclass(frozen=True)
class Rollout:
    """Work for a sampler, which gives an `Episode` for each entry."""

    begin: Callable[[Any, Limits], EpisodeState]
    """Is called with an entry, where its episode is played."""
    pools: EnvironmentPools
    concurrency: int
    reproducible: bool
    uses_policy: bool = True

    player = EnvironmentPlayer
    movable = False

    def of(self, entry: Any) -> "Rollout":
        return self


def _late(config: EnvironmentConfig) -> str:
    return f"did not end within environment.timeout_seconds ({config.timeout_seconds:g})"
