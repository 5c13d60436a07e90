"""What a rank of a separate rollout pool runs in place of the method: the trainer's work, in order, until it exits."""

import pickle
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

import torch.distributed as dist
from torch import Tensor

from tp.data.tokens import ChatTokenizer
from tp.device import world
from tp.device.clock import Clock
from tp.device.colocation import Colocation
from tp.device.weight_sync import PeerGone, WeightSyncGroup
from tp.inference.engine import Engine
from tp.inference.pool import COMMANDS, ITEMS, READY, Done, Push, Start, Work
from tp.inference.sampler import LocalSampler
from tp.runs.job import Job


def run(job: Job) -> None:
    """A trainer that fails reports that itself, so its exit is never this rank's error."""
    with suppress(PeerGone):
        sync_group = WeightSyncGroup(job.rank, job.world_size, job.samplers, world.device(job.device))
        with closing(_Rank(job, sync_group)) as rank:
            rank.serve()


@dataclass
class _Received:
    """The trainer's weights, as an engine's `Policy`."""

    sync_group: WeightSyncGroup
    updates: int = 0
    adapter: tuple[tuple[str, Tensor], ...] = ()

    def weights(self, base: bool = False) -> Iterator[tuple[str, Tensor]]:
        return self.sync_group.weights() if base else iter(self.adapter)


class _Rank:
    def __init__(self, job: Job, sync_group: WeightSyncGroup) -> None:
        start: Start = sync_group.receive(0, COMMANDS)
        self._sync_group = sync_group
        self._policy = _Received(sync_group)
        self._clock = Clock(job.beat)
        self._size = start.setup.generation.vllm_cfg.tensor_parallel_size
        self._adapted = bool(start.setup.adapter)
        self._inbox: SimpleQueue[Push | tuple[Work, list[bytes]] | Exception] = SimpleQueue()
        self._backlog: deque[tuple[Work, list[bytes]]] = deque()
        engine, rank = divmod(job.rank - sync_group.trainers, self._size)
        if rank == 0:
            Thread(target=self._listen, daemon=True).start()
        job.beat()
        own = world.Own(dist.PrefixStore(f"tp/engine/{engine}", sync_group.store), rank, self._size)
        setup = replace(start.setup, device=world.start(job.device, own))
        parts = (self._policy, ChatTokenizer(*start.tokenizer), setup.generation, setup.length, self._clock)
        self._sampler = LocalSampler(*parts, Engine(setup, Colocation()), between_steps=self._take_commands)

    def close(self) -> None:
        self._sampler.engine.close()

    def serve(self) -> None:
        while True:
            self._clock.beat()
            self._take_commands(patience=0 if self._backlog else 1)
            if self._backlog:
                self._perform(*self._backlog.popleft())

    def _listen(self) -> None:
        """Takes letters as they come, so that the trainer never waits to hand one over."""
        try:
            while True:
                command = self._sync_group.receive(0, COMMANDS)
                if isinstance(command, Work):
                    command = command, [self._sync_group.receive(sender, ITEMS) for sender in command.senders]
                self._inbox.put(command)
        except Exception as error:
            self._inbox.put(error)

    def _take_commands(self, patience: float = 0) -> None:
        """Weights go in at once, and work waits its turn."""
        command: Any = None
        if world.rank() == 0:
            with suppress(Empty):
                command = self._inbox.get(timeout=patience)
        command = world.from_first(command, self._size)
        if isinstance(command, Exception):
            raise command
        if isinstance(command, Push):
            self._receive(command)
        elif command:
            self._backlog.append(command)

    def _receive(self, push: Push) -> None:
        """A new adapter waits for the next work, so that an episode keeps the one that it began with."""
        if world.rank() == 0:
            self._sync_group.send({0: None}, READY)
        self._policy.updates = push.updates
        if self._adapted:
            self._policy.adapter = tuple(self._sync_group.weights())
        if push.base:
            self._sampler.engine.ready(self._policy)

    def _perform(self, work: Work, parcels: list[bytes]) -> None:
        """The engine's first rank has all the items, and the others follow it with none."""
        parts = [pickle.loads(parcel) for parcel in parcels] if world.rank() == 0 else []
        results = iter(pickle.loads(work.pickled)(self._sampler, [item for part in parts for item in part]))
        seconds = self._clock.read().get("perf/sample_s", 0.0)
        peak = self._clock.peak_memory_gib()
        done = [Done(list(islice(results, len(part))), seconds / len(parts), int(peak * 2**30)) for part in parts]
        if done:  # the trainer takes them when it needs them
            Thread(
                target=self._deliver, args=(dict(zip(work.senders, done, strict=True)), work.tag), daemon=True
            ).start()

    def _deliver(self, letters: dict[int, Done], tag: int) -> None:
        try:
            self._sync_group.send(letters, tag)
        except Exception as error:
            self._inbox.put(error)
