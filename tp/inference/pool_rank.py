"""What a rank of a separate rollout pool runs in place of the method, until the trainer is done."""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from queue import SimpleQueue
from threading import Thread

import torch.distributed as dist
from torch import Tensor

from tp.data.tokens import ChatTokenizer
from tp.device import world
from tp.device.clock import Clock
from tp.device.colocation import Colocation
from tp.device.mail import Mail, PeerGone, connect
from tp.device.weight_sync import WeightSyncGroup
from tp.inference import worker
from tp.inference.batch import BatchUpdate, ContinuousBatch
from tp.inference.engine import Engine
from tp.inference.limits import Limits
from tp.inference.pool import COMMANDS, READY, Close, Push, Start
from tp.inference.request import Response
from tp.inference.worker import Worker
from tp.runs.job import Job

_Command = Push | Close | Exception


def run(job: Job) -> None:
    """A trainer that fails reports that itself, so its exit is never this rank's error."""
    with suppress(PeerGone):
        sync_group = WeightSyncGroup(job.rank, job.world_size, job.samplers, world.device(job.device))
        with closing(_Rank(job, sync_group)) as rank:
            rank.serve()


@dataclass
class _Received:
    """The trainer's weights, as an engine's `WeightSource`."""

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
        self._commands: SimpleQueue[_Command] = SimpleQueue()
        engine, rank = divmod(job.rank - sync_group.trainers, self._size)
        if rank == 0:
            Thread(target=self._listen, daemon=True).start()
        job.beat()
        own = world.Own(dist.PrefixStore(f"engine/{engine}", sync_group.store), rank, self._size)
        setup = replace(start.setup, device=world.start(job.device, own))
        limits = Limits(ChatTokenizer(*start.tokenizer), setup.generation, setup.length, job.beat)
        self._batch = ContinuousBatch(Engine(setup, Colocation()), limits.tokenizer, setup.generation, job.rank)
        self._worker = None
        if rank == 0:
            mail = Mail(connect(start.mail_prefix))
            engines = sync_group.samplers // self._size
            self._worker = Worker(limits, self._batch, mail, engine, engines, self._clock.own_peak_bytes)

    def close(self) -> None:
        self._batch.engine.close()

    def serve(self) -> None:
        ended: dict[int, Response] = {}
        while True:
            self._clock.beat()
            update, command = world.from_first(self._decide(ended), self._size)
            ended = worker.run(self._batch, update)
            if isinstance(command, Exception):
                raise command
            if command and world.rank() == 0:
                self._sync_group.send({0: None}, READY)
            if isinstance(command, Close):
                return
            if command:
                self._receive(command)

    def _decide(self, ended: dict[int, Response]) -> tuple[BatchUpdate, _Command | None]:
        """The engine's other ranks follow what its first decides."""
        if self._worker is None:
            return BatchUpdate(), None
        if not self._commands.empty():
            return self._worker.hold(ended), self._commands.get()
        try:
            return self._worker.advance(ended), None
        except PeerGone as error:
            return BatchUpdate(), error

    def _listen(self) -> None:
        """Takes commands as they come, so that the trainer never waits to hand one over."""
        try:
            while not isinstance(command := self._sync_group.receive(0, COMMANDS), Close):
                self._commands.put(command)
            self._commands.put(command)
        except Exception as error:
            self._commands.put(error)

    def _receive(self, push: Push) -> None:
        self._policy.updates = push.updates
        if push.adapter:
            self._policy.adapter = tuple(self._sync_group.weights())
        with self._clock.phase("weights"):
            self._batch.ready(self._policy, push.version)
