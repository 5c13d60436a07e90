"""The one scheduler of a job. It runs between the steps of the first engine, and never waits.

Engines take steps in rounds, and report after each. A synchronous rollout runs in lockstep: the scheduler answers whole
rounds, so what it deals depends on counts of steps and not on the clock, and a run repeats exactly. Its answer is for
the round after next, so that no engine waits for it. Other rollouts run free, and each report is answered as it comes.
"""

from collections import deque
from dataclasses import dataclass, field

from tp.device.mail import Mail
from tp.inference import letters
from tp.inference.dealing import Dealer
from tp.inference.letters import (
    Assignment,
    Batch,
    Delivery,
    Demand,
    Interrupt,
    Key,
    Order,
    Report,
    Snapshot,
    StreamPlan,
    Usage,
    Verdict,
)
from tp.inference.quota import Quota

_TIME_TO_SCORE = 1 / 8
"""In lockstep a verdict counts after this share of the rounds that its group took, so slow rewards stall no engine."""


@dataclass
class _Stream:
    plan: StreamPlan
    quota: Quota
    running: bool = False
    admitted_in: dict[int, int] = field(default_factory=dict)
    """The round, for each group that is being sampled."""
    unjudged: dict[int, float] = field(default_factory=dict)
    """For each group that has been sampled, the round in which its verdict counts in lockstep."""
    verdicts: dict[int, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class _Closing:
    """A delivery that waits for all engines to have followed an order."""

    stream: int
    batch: Batch | None
    usage: dict[int, Usage] = field(default_factory=dict)


class Scheduler:
    def __init__(self, mail: Mail, engines: int) -> None:
        mail.claim(letters.SCHEDULER)
        self._mail = mail
        self._reports: list[deque[Report]] = [deque() for _ in range(engines)]
        self._dealer: Dealer | None = None
        self._streams: dict[int, _Stream] = {}
        self._demands: deque[Demand | Snapshot] = deque()
        self._interrupted: set[int] = set()
        self._served: int | None = None
        """The stream whose demand is being met."""
        self._closing: _Closing | None = None
        self._lockstep = False
        self._serial = 0
        self._round = 0
        self._orders = self._new_orders()

    @property
    def is_busy(self) -> bool:
        """Whether a delivery is owed."""
        return self._served is not None or self._closing is not None or bool(self._demands)

    def pump(self) -> None:
        """Answers the letters that have come."""
        news = self._mail.receive(letters.SCHEDULER)
        for letter in news:
            self._file(letter)
        if not news or not self._has_met_the_engines():
            return
        if self._lockstep:
            self._answer_rounds()
        if not self._lockstep:
            self._answer_reports()

    def _file(self, letter: object) -> None:
        match letter:
            case Report():
                self._reports[letter.engine].append(letter)
            case Verdict():
                self._streams[letter.stream].verdicts[letter.group] = letter.useful
            case Interrupt():
                self._interrupted.add(letter.stream)
            case Demand() | Snapshot():
                self._interrupted.discard(letter.stream)  # that one came after its demand had been met
                self._demands.append(letter)

    def _has_met_the_engines(self) -> bool:
        """Each begins with a report of its size."""
        if self._dealer is None and all(self._reports):
            self._dealer = Dealer([reports.popleft() for reports in self._reports])
        return self._dealer is not None

    def _answer_rounds(self) -> None:
        assert self._served is not None
        stream = self._streams[self._served]
        while self._lockstep and self._round_is_over(stream):
            self._round += 1
            for reports in self._reports:
                self._note(reports.popleft())
            self._advance()

    def _round_is_over(self, stream: _Stream) -> bool:
        """Its reports have come, and so have the verdicts that count in it."""
        assert self._dealer and self._served is not None
        if not self._dealer.is_sampling(self._served):
            stream.unjudged = dict.fromkeys(stream.unjudged, 0)
        due = [group for group, when in stream.unjudged.items() if when <= self._round]
        if not all(self._reports) or any(group not in stream.verdicts for group in due):
            return False
        _judge(stream, due)
        return True

    def _answer_reports(self) -> None:
        for reports in self._reports:
            while reports:
                self._note(reports.popleft())
        for stream in self._streams.values():
            _judge(stream, [group for group in stream.unjudged if group in stream.verdicts])
        if self._closing and len(self._closing.usage) == len(self._reports):
            self._deliver(self._closing)
        if self._demands and self._served is None and self._closing is None:
            self._begin(self._demands.popleft())
        else:
            self._advance()

    def _note(self, report: Report) -> None:
        assert self._dealer
        self._dealer.note(report)
        for number, group, _ in report.finished:
            stream = self._streams[number]
            if stream.quota.finish_episode(group):
                took = self._round - stream.admitted_in.pop(group)
                stream.unjudged[group] = self._round + _TIME_TO_SCORE * took
        if report.usage and self._closing:
            self._closing.usage[report.engine] = report.usage

    def _begin(self, demand: Demand | Snapshot) -> None:
        if isinstance(demand, Snapshot):
            self._close(demand.stream, None)
            return
        if demand.plan:
            self._streams[demand.stream] = _Stream(demand.plan, Quota(demand.plan))
            for order in self._orders:
                order.plans[demand.stream] = demand.plan
        stream = self._streams[demand.stream]
        stream.quota.demand(demand)
        is_alone = not any(other.running for other in self._streams.values())
        self._lockstep = is_alone and stream.plan.work.reproducible and not stream.plan.max_age
        self._served = demand.stream
        self._round = 0
        if not stream.running:
            stream.running = True
            for order in self._orders:
                order.resume.append(demand.stream)
        self._advance()
        if self._lockstep and len(self._reports) > 1:
            self._send()  # the round that the engines take while their first reports are answered

    def _advance(self) -> None:
        """Ends the demand that is being met, or else deals what there is room for."""
        if self._served is not None:
            batch = self._streams[self._served].quota.take()
            owed = [self._served, *(demand.stream for demand in self._demands)]
            if batch or self._interrupted.intersection(owed):
                self._close(self._served, batch)
                return
        self._deal()
        self._send()

    def _deal(self) -> None:
        """Nothing while a delivery is closing, which would then wait for the engines to read the new prompts."""
        assert self._dealer
        if self._closing:
            return
        running = {number: stream for number, stream in self._streams.items() if stream.running}
        for number, stream in running.items():
            self._admit(number, stream)
        by_urgency = sorted(running, key=lambda number: number != self._served)
        self._dealer.deal({number: running[number].plan.work for number in by_urgency}, self._orders)

    def _admit(self, number: int, stream: _Stream) -> None:
        assert self._dealer
        for offer in stream.quota.admit():
            if stream.plan.replacements:
                stream.admitted_in[offer.number] = self._round
            for i, entry in enumerate(offer.entries):
                key = Key(number, offer.number, i)
                self._dealer.enqueue(Assignment(key, offer.owner, entry, offer.prompt_tokens, offer.saved.get(i, {})))

    def _close(self, number: int, batch: Batch | None) -> None:
        stream = self._streams[number]
        stream.running = stream.running and stream.plan.overlaps
        self._served = None
        self._lockstep = False
        self._closing = _Closing(number, batch)
        for order in self._orders:
            order.closing = True
            if not stream.running:
                order.pause.append(number)
            if not stream.running or batch is None:
                order.snapshot.append(number)
        self._send()

    def _deliver(self, closing: _Closing) -> None:
        usage = [usage for _, usage in sorted(closing.usage.items())]
        self._mail.send(letters.DELIVERIES, Delivery(closing.stream, closing.batch, usage))
        if closing.batch and self._streams[closing.stream].plan.size is None:
            del self._streams[closing.stream]
        self._closing = None

    def _send(self) -> None:
        for engine, order in enumerate(self._orders):
            order.lockstep = self._lockstep
            if order != Order(order.serial):
                self._mail.send(letters.engine_address(engine), order)
        self._orders = self._new_orders()

    def _new_orders(self) -> list[Order]:
        self._serial += 1
        return [Order(self._serial) for _ in self._reports]


def _judge(stream: _Stream, groups: list[int]) -> None:
    for group in sorted(groups):
        del stream.unjudged[group]
        stream.quota.judge(group, stream.verdicts.pop(group))
