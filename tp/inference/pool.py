"""The trainer's side of a separate rollout pool. pool_rank.py is the other."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

from tp.config.schema import Context
from tp.data.config import TokenizerConfig
from tp.device import world
from tp.device.clock import Clock
from tp.device.mail import Backoff, Mail, connect
from tp.device.weight_sync import WeightSyncGroup
from tp.inference.engine import EngineSetup, WeightSource
from tp.inference.letters import Work
from tp.inference.limits import Limits
from tp.inference.sampler import Sampler

COMMANDS, READY = range(2)
"""Tags of letters."""


@dataclass(frozen=True)
class Start:
    """The first command, to every rank of the pool. The others go to each engine's first rank."""

    setup: EngineSetup
    tokenizer: tuple[TokenizerConfig, str, Context]
    mail_prefix: str


@dataclass(frozen=True)
class Push:
    """A broadcast follows: with ``adapter`` of that, and then with ``base`` of the model."""

    updates: int
    version: int
    adapter: bool
    base: bool


@dataclass(frozen=True)
class Close:
    """The last command."""


def start_pool(sync_group: WeightSyncGroup, start: Start) -> None:
    """The engines start while the trainer does."""
    if world.rank() == 0:
        sync_group.send(
            dict.fromkeys(range(sync_group.trainers, sync_group.trainers + sync_group.samplers), start), COMMANDS
        )


class PoolSampler(Sampler):
    overlaps = True

    def __init__(
        self, policy: WeightSource, limits: Limits, clock: Clock, sync_group: WeightSyncGroup, start: Start
    ) -> None:
        super().__init__(policy, limits, clock, Mail(connect(start.mail_prefix)))
        self._sync_group = sync_group
        self._adapted = start.setup.adapter is not None
        size = limits.config.vllm_cfg.tensor_parallel_size
        self._engines = range(sync_group.trainers, sync_group.trainers + sync_group.samplers, size)
        self._pushed: tuple[int, int] | None = None

    def close(self) -> None:
        """Or the engines would still be looking for letters when the first rank exits, and log that."""
        if world.rank() == 0:
            self._command(Close())

    def _update_weights(self, work: Work) -> None:
        is_stale = self._pushed != (self.policy.updates, self.version)
        if self._pushed is None or (is_stale and work.uses_policy):
            self._push()

    def _sample_until(self, is_delivered: Callable[[], bool]) -> None:
        backoff = Backoff()
        while not is_delivered():
            backoff.sleep()

    def _push(self) -> None:
        """An engine that is at work takes it between two of its rounds."""
        base = self._pushed is None or (not self._adapted and self._pushed[0] != self.policy.updates)
        if world.rank() == 0:
            self._command(Push(self.policy.updates, self.version, self._adapted, base))
        world.await_others(self.clock.beat)  # here, and not in an NCCL call that would time out
        if self._adapted:
            self._sync_group.broadcast(self.policy.weights())
        if base:
            self._sync_group.broadcast(self.policy.weights(base=True))
        self._pushed = self.policy.updates, self.version

    def _command(self, command: Push | Close) -> None:
        """Waits until each engine is ready for it. This rank shows signs of life; an engine that hangs does not."""
        self._sync_group.send(dict.fromkeys(self._engines, command), COMMANDS)
        with ThreadPoolExecutor(1) as executor:
            answers = executor.submit(lambda: [self._sync_group.receive(engine, READY) for engine in self._engines])
            while not wait([answers], timeout=1).done:
                self.clock.beat()
        answers.result()
