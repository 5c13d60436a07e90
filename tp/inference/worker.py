"""One engine's side of the scheduler. Its first rank follows the orders, and tells its other ranks what to run."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping

from tp.device.mail import Backoff, Mail
from tp.inference import letters
from tp.inference.batch import BatchUpdate, ContinuousBatch
from tp.inference.episodes import LiveEpisodes
from tp.inference.letters import Assignment, Key, Order, Played, Report, StreamPlan, Unfinished, Usage
from tp.inference.limits import Limits
from tp.inference.request import Response
from tp.inference.scheduler import Scheduler

_LONGEST_ROUND = 32
_IDLE_SECONDS = 0.01
"""How long an engine with no request waits for its environments at a time."""


def run(batch: ContinuousBatch, update: BatchUpdate) -> dict[int, Response]:
    """On every rank of an engine. Returns the responses that have ended."""
    batch.change(update)
    ended: dict[int, Response] = {}
    for _ in range(update.steps):
        if len(batch):
            ended |= batch.step()
    return ended


class Worker:
    """Call `advance`, and `run` what it returns, in turn."""

    def __init__(
        self,
        limits: Limits,
        batch: ContinuousBatch,
        mail: Mail,
        number: int,
        engines: int,
        peak_bytes: Callable[[], int] = lambda: 0,
    ) -> None:
        self._batch = batch
        self._mail = mail
        self._number = number
        self._peak_bytes = peak_bytes
        self._episodes = LiveEpisodes(limits, batch)
        self.scheduler = Scheduler(mail, engines) if number == 0 else None
        # The scheduler reads a report of each engine in each round. That takes it about as long for any number.
        self._round_length = min(engines, _LONGEST_ROUND)
        self._plans: dict[int, StreamPlan] = {}
        self._orders: deque[Order] = deque()
        self._order = Order()
        """The last that was followed."""
        self._steps_left = 0
        self._owes_report = True
        self._finished: list[Key] = []
        self._returned: list[Assignment] = []
        self._backoff = Backoff()
        self._usage = Usage()
        self._counted_until = time.perf_counter()
        self._requests_in_step = 0
        mail.claim(letters.engine_address(number))

    def start_clock(self) -> None:
        """The time since the last call of `advance` was not the engine's, as while the trainer had the device."""
        self._counted_until = time.perf_counter()

    def advance(self, responses: Mapping[int, Response]) -> BatchUpdate:
        self._count_time()
        self._episodes.take(responses)
        self._play(_IDLE_SECONDS if self._steps_left and not (responses or self._episodes.in_vllm) else 0)
        if not self._steps_left or not self._episodes.has_work:
            self._next_round()
        return self._update()

    def hold(self, responses: Mapping[int, Response]) -> BatchUpdate:
        """In place of `advance`, before new weights come. The requests go on under those."""
        self._count_time()
        self._episodes.take(responses)
        self._episodes.hold_all()
        self._requests_in_step = 0
        return self._take_update()

    def _next_round(self) -> None:
        self._steps_left = 0
        if self._owes_report or (self._finished and not self._order.lockstep):
            self._report()
        if self.scheduler:
            self.scheduler.pump()
        self._orders.extend(self._mail.receive(letters.engine_address(self._number)))
        is_told = bool(self._orders)
        while self._orders:
            self._follow(self._orders.popleft())
            if self._order.lockstep or self._order.closing:
                break
        if self._episodes.update.last:
            return
        if is_told or (self._episodes.has_work and not self._order.lockstep):
            self._steps_left = self._round_length
            self._owes_report = True
            self._backoff.reset()
        else:
            self._backoff.sleep()

    def _follow(self, order: Order) -> None:
        episodes = self._episodes
        self._order = order
        self._plans |= order.plans
        for stream in order.resume:
            episodes.resume(stream)
            episodes.update.fresh = True
        if order.recall:
            for assignment, unfinished in episodes.hand_back(order.recall):
                self._returned.append(assignment)
                self._to_owners([(assignment.owner, unfinished)])
            self._mail.flush()  # so that it comes before what the next engine sends
        for assignment in order.assignments:
            episodes.start(assignment, self._plans[assignment.key.stream])
        self._play()
        for stream in order.pause:
            episodes.pause(stream)
        for stream in order.snapshot:
            self._to_owners(episodes.snapshot(stream))
        if order.closing:
            self._close(order)

    def _close(self, order: Order) -> None:
        for stream in order.pause:
            if self._plans[stream].size is None:
                del self._plans[stream]
        self._mail.flush()
        self._usage.peak_bytes = self._peak_bytes()
        self._report(self._usage)
        self._usage = Usage()
        self._episodes.update.last = not self._episodes.running

    def _play(self, patience: float = 0) -> None:
        played = self._episodes.play(patience)
        self._finished += [letter.key for _, letter in played]
        self._to_owners(played)

    def _to_owners(self, addressed: Iterable[tuple[int, Played | Unfinished]]) -> None:
        parcels: dict[int, list[Played | Unfinished]] = {}
        for owner, letter in addressed:
            parcels.setdefault(owner, []).append(letter)
        for owner, parcel in parcels.items():
            self._mail.send(letters.owner_address(owner), parcel)

    def _report(self, usage: Usage | None = None) -> None:
        report = Report(
            engine=self._number,
            serial=self._order.serial,
            most_tokens=self._batch.most_tokens,
            most_requests=self._batch.most_requests,
            tokens=self._episodes.tokens(),
            finished=self._finished,
            returned=self._returned,
            usage=usage,
        )
        self._mail.send(letters.SCHEDULER, report)
        self._finished = []
        self._returned = []
        self._owes_report = False

    def _update(self) -> BatchUpdate:
        episodes = self._episodes
        if self._steps_left:
            episodes.submit()
            # An environment's answer joins the batch at the very next step.
            episodes.update.steps = 1 if episodes.waits_for_others else self._steps_left
            self._steps_left -= episodes.update.steps
        self._requests_in_step = episodes.in_vllm if episodes.update.steps else 0
        return self._take_update()

    def _take_update(self) -> BatchUpdate:
        update = self._episodes.update
        self._episodes.update = BatchUpdate()
        return update

    def _count_time(self) -> None:
        now = time.perf_counter()
        seconds = now - self._counted_until
        self._counted_until = now
        self._usage.open_seconds += seconds
        self._usage.busy_seconds += seconds * bool(self._requests_in_step)
        self._usage.request_seconds += seconds * self._requests_in_step
