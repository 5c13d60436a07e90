"""What a method samples through. Every rank makes the same calls, each with the groups that it owns."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import count, zip_longest
from typing import Any, Generic, TypeVar

from tp.device import world
from tp.device.clock import Clock
from tp.device.mail import Backoff, Mail, connect
from tp.inference import letters, worker
from tp.inference.batch import ContinuousBatch
from tp.inference.engine import WeightSource
from tp.inference.inbox import Inbox, OwnGroup, Scoring
from tp.inference.letters import Batch, Delivery, Demand, Interrupt, Offer, Snapshot, StreamPlan, Usage, Work
from tp.inference.limits import Limits
from tp.inference.players import OneResponse
from tp.inference.request import Progress, Request, Response, oldest_version
from tp.inference.worker import Worker

_R = TypeVar("_R")
_SECONDS_BETWEEN_LOOKS = 0.5
"""At whether the job is to stop, which is a file."""
_samplers = count()


class RolloutPaused(Exception):
    """The job is to stop, and the groups that were asked for are not complete."""


@dataclass(frozen=True)
class Future(Generic[_R]):
    """Work that was submitted. Every rank calls ``result`` once, in the same order, and waits there for its share."""

    result: Callable[[], list[_R]]


@dataclass(frozen=True)
class GroupRequest:
    number: int
    """No other group of its stream has it, on any rank."""
    entries: Sequence[Any]
    prompt_tokens: int = 0
    label: Any = None
    """It stays on this rank, for scoring."""


class Sampler:
    """What a method may use, whether vLLM runs in its own ranks or in a separate pool."""

    overlaps = False
    """Whether the engines can go on while the trainer works."""

    def __init__(self, policy: WeightSource, limits: Limits, clock: Clock, mail: Mail) -> None:
        self.policy = policy
        self.limits = limits
        self.clock = clock
        self.version = 0
        """How many steps have been trained into the policy."""
        self._usage: list[Usage] = []
        self._must_pause: Callable[[], bool] = lambda: False
        self._mail = mail
        self._inbox = Inbox(mail, world.rank())
        self._streams = count()
        self._deliveries: dict[int, Delivery] = {}
        if world.rank() == 0:
            mail.claim(letters.DELIVERIES)

    def stream(self, plan: StreamPlan, scoring: Scoring) -> "Stream":
        return Stream(self, next(self._streams), plan, scoring)

    def submit(
        self, work: Work, groups: Sequence[GroupRequest], *, validation: bool = False, scoring: Scoring | None = None
    ) -> Future[Any]:
        """Plays all these groups, with weights that are no older than the trainer's are now.

        The future gives each group's results, or what ``scoring`` makes of them.
        """
        stream = self.stream(StreamPlan(work=work, validation=validation), scoring or Scoring())
        for group in groups:
            stream.offer(group)
        stream.ask()

        def result() -> list[Any]:
            with closing(stream):
                stream.wait()
                return [stream.take(group.number).scored for group in groups]

        if self.overlaps:
            return Future(result)
        results = result()
        return Future(lambda: results)

    def generate(self, requests: Sequence[Request], *, validation: bool = False) -> list[Response]:
        """One response for each request, from the trainer's current weights."""
        groups = [GroupRequest(own_number(i), [request], len(request.ids)) for i, request in enumerate(requests)]
        return [response for [response] in self.submit(OneResponse(), groups, validation=validation).result()]

    @contextmanager
    def pausing(self, when: Callable[[], bool]) -> Iterator[None]:
        """Within this, a wait for groups raises `RolloutPaused` once that comes true. Only the first rank asks it."""
        before, self._must_pause = self._must_pause, when
        try:
            yield
        finally:
            self._must_pause = before

    def take_usage(self) -> list[Usage]:
        """Each engine's, since the last call."""
        usage, self._usage = self._usage, []
        return usage

    def close(self) -> None:
        """After the last step."""

    def _update_weights(self, work: Work) -> None:
        raise NotImplementedError

    def _sample_until(self, is_delivered: Callable[[], bool]) -> None:
        """Only the first rank learns of a delivery. On the others the function is always true."""
        raise NotImplementedError

    def _await(self, stream: int) -> Batch | None:
        looked = time.monotonic()

        def is_delivered() -> bool:
            nonlocal looked
            self.clock.beat()
            self._inbox.check()
            if world.rank() > 0:
                return True
            if time.monotonic() > looked + _SECONDS_BETWEEN_LOOKS:
                looked = time.monotonic()
                if self._must_pause():
                    self._mail.send(letters.SCHEDULER, Interrupt(stream))
            self._deliveries |= {delivery.stream: delivery for delivery in self._mail.receive(letters.DELIVERIES)}
            return stream in self._deliveries

        def beat() -> None:
            self.clock.beat()
            self._inbox.check()  # the scheduler may be waiting for a verdict from this rank

        self._sample_until(is_delivered)
        world.await_others(beat)
        delivery = world.from_first(self._deliveries.pop(stream, None), world.size())
        assert delivery is not None
        self._usage = [new + old for new, old in zip_longest(delivery.usage, self._usage, fillvalue=Usage())]
        self._inbox.read()
        return delivery.batch

    def _await_scores(self, stream: int, groups: list[int]) -> None:
        """A slow reward does not hold up a job that is to stop."""
        while True:
            self.clock.beat()
            scored = self._inbox.are_scored(stream, groups, _SECONDS_BETWEEN_LOOKS)
            if not world.anyone(not scored):
                return
            if world.anyone(world.rank() == 0 and self._must_pause()):
                raise RolloutPaused


class Stream:
    """Groups are offered, and come back in batches, each to the rank that offered it."""

    def __init__(self, sampler: Sampler, number: int, plan: StreamPlan, scoring: Scoring) -> None:
        self.plan = plan
        self._sampler = sampler
        self._inbox = sampler._inbox
        self._number = number
        self._scoring = scoring if plan.replacements else replace(scoring, is_useful=None)
        self._offers: list[Offer] = []
        self._is_known = False
        """To the scheduler."""
        self._is_asked = False
        """For a batch that has not been waited for."""

    def offer(self, group: GroupRequest, saved: dict[int, Progress] | None = None) -> None:
        """The scheduler learns of it with the next `ask`. ``saved`` is what `progress` gave for it."""
        saved = saved or {}
        offer = Offer(group.number, world.rank(), group.entries, group.prompt_tokens, saved, oldest_version(saved))
        self._offers.append(offer)
        self._inbox.groups[self._number, group.number] = OwnGroup(
            group.label, len(group.entries), self._scoring, dict(saved)
        )

    def ask(self, batches_left: int = 1) -> None:
        """Has the next batch sampled. No more groups are begun than that many batches can hold."""
        sampler = self._sampler
        with sampler.clock.phase("weights"):
            sampler._update_weights(self.plan.work)
        self._inbox.watch(self._number)
        offers = [offer for theirs in world.to_first(self._offers) for offer in theirs]
        if world.rank() == 0:
            offers.sort(key=lambda offer: (offer.began is None, offer.number))
            plan = None if self._is_known else self.plan
            demand = Demand(
                stream=self._number, plan=plan, offers=offers, version=sampler.version, batches_left=batches_left
            )
            sampler._mail.send(letters.SCHEDULER, demand)
        self._offers = []
        self._is_known = True
        self._is_asked = True

    def wait(self) -> Batch:
        """All ranks' groups, once they are scored."""
        with self._sampler.clock.phase("sample"):
            batch = self._sampler._await(self._number)
        self._is_asked = False
        if not self.plan.overlaps:
            self._inbox.unwatch(self._number)
        if batch is None:
            raise RolloutPaused
        with self._sampler.clock.phase("score") if self._scoring.score else nullcontext():
            self._sampler._await_scores(self._number, [*batch.groups, *batch.rejected])
        return batch

    def interrupt(self) -> None:
        """In place of `wait`, where the job stops. `progress` then has all that was sampled."""
        if not self._is_asked:
            return
        if world.rank() == 0:
            self._sampler._mail.send(letters.SCHEDULER, Interrupt(self._number))
        self._sampler._await(self._number)
        self._is_asked = False

    def owns(self, number: int) -> bool:
        return (self._number, number) in self._inbox.groups

    def take(self, number: int) -> OwnGroup:
        """One of this rank's groups that a batch has named."""
        return self._inbox.take(self._number, number)

    def progress(self) -> list[OwnGroup]:
        """This rank's groups that are in no batch yet, with all that has been sampled for them."""
        if self.plan.overlaps and self._is_known:
            if world.rank() == 0:
                self._sampler._mail.send(letters.SCHEDULER, Snapshot(self._number))
            self._sampler._await(self._number)
        groups = sorted(self._inbox.groups.items(), key=lambda item: item[0])
        return [replace(group, progress=dict(group.progress)) for (own, _), group in groups if own == self._number]

    def close(self) -> None:
        self._inbox.drop(self._number)


class LocalSampler(Sampler):
    """Each rank has its part of an engine."""

    def __init__(self, policy: WeightSource, limits: Limits, clock: Clock, batch: ContinuousBatch) -> None:
        super().__init__(policy, limits, clock, Mail(connect(mail_prefix()) if world.size() > 1 else None))
        self._batch = batch
        self._size = limits.config.vllm_cfg.tensor_parallel_size
        engine, rank = divmod(world.rank(), self._size)
        self._worker = Worker(limits, batch, self._mail, engine, world.size() // self._size) if rank == 0 else None

    def _update_weights(self, work: Work) -> None:
        self._batch.ready(self.policy, self.version)

    def _sample_until(self, is_delivered: Callable[[], bool]) -> None:
        leader = self._worker
        if leader:
            leader.start_clock()
        ended: dict[int, Response] = {}
        while True:
            is_delivered()
            update = world.from_first(leader.advance(ended) if leader else None, self._size)
            assert update is not None
            ended = worker.run(self._batch, update)
            if update.last:
                break
        backoff = Backoff()
        while leader and leader.scheduler:  # which has yet to hear that the other engines have paused
            leader.scheduler.pump()
            if is_delivered():
                break
            backoff.sleep()


def own_number(index: int) -> int:
    """A number for this rank's group with that index, which no other rank's group has."""
    return index * world.size() + world.rank()


def mail_prefix() -> str:
    """The same on all ranks, and new for each sampler."""
    return f"tp/rollouts/{next(_samplers)}"
