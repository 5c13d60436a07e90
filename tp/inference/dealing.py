"""Which engine gets which episode. An engine takes them as it has room, and the others wait in one queue."""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tp.inference.letters import Assignment, Key, Order, Report, Work
from tp.inference.request import tokens_in

_FULL = 0.9
"""An engine is dealt nothing beyond this share of its KV cache, so that its responses can grow."""
_GROWTH = 32
"""Tokens that a new response is taken to need before the engine next reports."""
_WORTH_MOVING = 8
"""Episodes by which two engines must differ. Below that, a step takes about as long in either."""


@dataclass
class _Engine:
    most_tokens: int
    most_requests: int
    episodes: Counter[int] = field(default_factory=Counter)
    """How many it has, by stream."""
    groups: Counter[tuple[int, int]] = field(default_factory=Counter)
    """The same by stream and group."""
    reported: Mapping[int, int] = field(default_factory=dict)
    """Tokens, by stream."""
    on_the_way: deque[tuple[int, int]] = field(default_factory=deque)
    """The serial and the tokens of each order that it had not seen when it reported."""
    recalled_in: int | None = None


@dataclass
class _Load:
    """An engine's, of the streams that are running."""

    number: int
    engine: _Engine
    tokens: int
    episodes: int

    def has_room(self, work: Work, stream: int) -> bool:
        if work.concurrency:
            has_place = self.engine.episodes[stream] < work.concurrency
        else:
            has_place = self.episodes < self.engine.most_requests
        return has_place and (self.episodes == 0 or self.tokens < _FULL * self.engine.most_tokens)


class Dealer:
    def __init__(self, greetings: Sequence[Report]) -> None:
        self._engines = [_Engine(report.most_tokens, report.most_requests) for report in greetings]
        self._waiting: dict[int, dict[int, deque[Assignment]]] = {}
        """By stream and group."""

    def enqueue(self, assignment: Assignment) -> None:
        stream, group, _ = assignment.key
        self._waiting.setdefault(stream, {}).setdefault(group, deque()).append(assignment)

    def is_sampling(self, stream: int) -> bool:
        return bool(self._waiting.get(stream)) or any(engine.episodes[stream] for engine in self._engines)

    def note(self, report: Report) -> None:
        engine = self._engines[report.engine]
        engine.reported = report.tokens
        while engine.on_the_way and engine.on_the_way[0][0] <= report.serial:
            engine.on_the_way.popleft()
        if engine.recalled_in is not None and engine.recalled_in <= report.serial:
            engine.recalled_in = None
        for key in [*report.finished, *(assignment.key for assignment in report.returned)]:
            _forget(engine, key)
        for assignment in report.returned:
            self.enqueue(assignment)

    def deal(self, running: Mapping[int, Work], orders: Sequence[Order]) -> None:
        """Adds to each engine's next order. The streams are given with the most urgent first."""
        loads = [_load(number, engine, running) for number, engine in enumerate(self._engines)]
        for stream, work in running.items():
            self._deal_stream(stream, work, loads, orders)
        nothing_waits = not any(self._waiting.get(stream) for stream in running)
        if nothing_waits and all(work.movable for work in running.values()):
            _rebalance(loads, orders)

    def _deal_stream(self, stream: int, work: Work, loads: Sequence[_Load], orders: Sequence[Order]) -> None:
        waiting = self._waiting.get(stream, {})
        while waiting and (with_room := [load for load in loads if load.has_room(work, stream)]):
            episodes = sum(map(len, waiting.values())) + sum(load.episodes for load in with_room)
            even_share = math.ceil(episodes / len(with_room))
            load = min((load for load in with_room if load.episodes < even_share), key=lambda load: load.tokens)
            group = self._next_group(stream, load.engine, waiting)
            while waiting[group] and load.episodes < even_share and load.has_room(work, stream):
                _assign(waiting[group].popleft(), load, orders[load.number])
            if not waiting[group]:
                del waiting[group]

    def _next_group(self, stream: int, engine: _Engine, waiting: Mapping[int, deque[Assignment]]) -> int:
        """One whose prompt the engine has, or else one whose prompt no engine has. Of those, the oldest."""
        own = [group for in_stream, group in engine.groups if in_stream == stream and group in waiting]
        if own:
            return min(own)
        in_order = sorted(waiting)
        whole = (group for group in in_order if not any((stream, group) in other.groups for other in self._engines))
        return next(whole, in_order[0])


def _load(number: int, engine: _Engine, running: Mapping[int, Work]) -> _Load:
    tokens = sum(engine.reported.get(stream, 0) for stream in running) + sum(sent for _, sent in engine.on_the_way)
    return _Load(number, engine, tokens, sum(engine.episodes[stream] for stream in running))


def _assign(assignment: Assignment, load: _Load, order: Order) -> None:
    stream, group, _ = assignment.key
    engine = load.engine
    prompt = 0 if (stream, group) in engine.groups else assignment.prompt_tokens
    tokens = prompt + tokens_in(assignment.saved) + _GROWTH
    engine.episodes[stream] += 1
    engine.groups[stream, group] += 1
    engine.on_the_way.append((order.serial, tokens))
    load.tokens += tokens
    load.episodes += 1
    order.assignments.append(assignment)


def _forget(engine: _Engine, key: Key) -> None:
    engine.episodes[key.stream] -= 1
    engine.groups[key.stream, key.group] -= 1
    if not engine.groups[key.stream, key.group]:
        del engine.groups[key.stream, key.group]


def _rebalance(loads: Sequence[_Load], orders: Sequence[Order]) -> None:
    """Calls episodes back from engines that have far more than others. The next deal gives them to those."""
    if any(load.engine.recalled_in is not None or load.engine.on_the_way for load in loads):
        return  # the loads are about to change
    by_tokens = sorted(loads, key=lambda load: load.tokens)
    for light, heavy in zip(by_tokens[: len(loads) // 2], reversed(by_tokens), strict=False):
        difference = heavy.episodes - light.episodes
        is_lopsided = difference >= _WORTH_MOVING and heavy.tokens >= 2 * light.tokens
        # vLLM makes requests wait where its cache is full.
        overflows = heavy.tokens > heavy.engine.most_tokens and light.tokens < light.engine.most_tokens / 2
        if difference >= 2 and (is_lopsided or overflows):
            orders[heavy.number].recall = difference // 2
            heavy.engine.recalled_in = orders[heavy.number].serial
