"""The trainer's side of a separate rollout pool. pool_rank.py is the other.

The first rank sends the commands. Items and results pass straight between the ranks that have them and the engines.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import accumulate, count
from typing import Any, TypeVar

import cloudpickle

from tp.config.schema import Context
from tp.data.config import TokenizerConfig
from tp.data.tokens import ChatTokenizer
from tp.device import world
from tp.device.clock import Clock
from tp.device.weight_sync import WeightSyncGroup
from tp.inference.engine import EngineSetup, WeightSource
from tp.inference.sampler import Future, LocalSampler, Sampler

_T = TypeVar("_T")
_R = TypeVar("_R")
COMMANDS, ITEMS, READY = range(3)
"""Tags of letters. Results have their work's own."""


@dataclass(frozen=True)
class Start:
    """The first order, to every rank of the pool. The others go to each engine's first rank."""

    setup: EngineSetup
    tokenizer: tuple[TokenizerConfig, str, Context]


@dataclass(frozen=True)
class Push:
    """A broadcast follows: of the adapter, if there is one, and then with ``base`` of the model."""

    updates: int
    base: bool


@dataclass(frozen=True)
class Work:
    tag: int
    pickled: bytes
    senders: list[int]


@dataclass(frozen=True)
class Done:
    results: list[Any]
    seconds: float
    """This letter's share of the time that its engine sampled."""
    peak_bytes: int


def start_pool(sync_group: WeightSyncGroup, start: Start) -> None:
    """The engines start while the trainer does."""
    if world.rank() == 0:
        sync_group.send(
            dict.fromkeys(range(sync_group.trainers, sync_group.trainers + sync_group.samplers), start), COMMANDS
        )


class PoolSampler(Sampler):
    overlaps = True

    def __init__(
        self,
        policy: WeightSource,
        tokenizer: ChatTokenizer,
        setup: EngineSetup,
        clock: Clock,
        sync_group: WeightSyncGroup,
    ) -> None:
        super().__init__(policy, tokenizer, setup.generation, setup.length, clock)
        self._sync_group = sync_group
        self._adapted = setup.adapter is not None
        self._tags = count(READY + 1)
        self._engines = range(
            sync_group.trainers, sync_group.trainers + sync_group.samplers, self.config.vllm_cfg.tensor_parallel_size
        )
        self._pushed: int | None = None

    def submit(self, work: Callable[[LocalSampler, Sequence[_T]], list[_R]], items: Sequence[_T]) -> Future[_R]:
        if self._pushed != self.policy.updates:
            with self.clock.phase("weights"):
                self._push()
        with self.clock.phase("sample"):
            routes = list(self._routes(world.gather(len(items))))
            tag = next(self._tags)
            if world.rank() == 0:
                senders: dict[int, list[int]] = {}
                for rank, engine, _ in routes:
                    senders.setdefault(engine, []).append(rank)
                pickled = cloudpickle.dumps(work)
                self._sync_group.send(
                    {engine: Work(tag, pickled, ranks) for engine, ranks in senders.items()}, COMMANDS
                )
            mine = {engine: cloudpickle.dumps(items[part]) for rank, engine, part in routes if rank == world.rank()}
            self._sync_group.send(mine, ITEMS)

        def result() -> list[_R]:
            with self.clock.phase("sample"):
                letters: list[Done] = self._await(list(mine), tag)
                world.await_others(self.clock.beat)
            for done in letters:
                self.clock.count("sampler_busy", done.seconds / len(self._engines))
                self.clock.note_memory(done.peak_bytes)
            return [one for done in letters for one in done.results]

        return Future(result)

    def _routes(self, counts: list[int]) -> Iterator[tuple[int, int, slice]]:
        """Which of a rank's items go to which engine. Neighbours stay together, since they share their prompt."""
        cuts = [sum(counts) * i // len(self._engines) for i in range(len(self._engines) + 1)]
        for rank, (size, end) in enumerate(zip(counts, accumulate(counts), strict=True)):
            for i, engine in enumerate(self._engines):
                first = max(0, cuts[i] - end + size)
                last = min(size, cuts[i + 1] - end + size)
                if first < last:
                    yield rank, engine, slice(first, last)

    def _push(self) -> None:
        """An engine that is at work takes it between two of its steps."""
        push = Push(self.policy.updates, base=self._pushed is None or not self._adapted)
        if world.rank() == 0:
            self._sync_group.send(dict.fromkeys(self._engines, push), COMMANDS)
            self._await(self._engines, READY)
        world.await_others(self.clock.beat)  # here, and not in an NCCL call that would time out
        if self._adapted:
            self._sync_group.broadcast(self.policy.weights())
        if push.base:
            self._sync_group.broadcast(self.policy.weights(base=True))
        self._pushed = push.updates

    def _await(self, engines: Sequence[int], tag: int) -> list[Any]:
        """A letter from each. This rank shows signs of life meanwhile; if an engine hangs, its own ranks do not."""
        with ThreadPoolExecutor(1) as executor:
            letters = executor.submit(lambda: [self._sync_group.receive(engine, tag) for engine in engines])
            while not wait([letters], timeout=1).done:
                self.clock.beat()
        return letters.result()
