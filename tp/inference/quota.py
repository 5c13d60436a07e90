"""Which groups of a stream are begun, and which make up its next batch."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass

from tp.inference.letters import Batch, Demand, Offer, StreamPlan


@dataclass
class _Group:
    number: int
    began: int
    """The version of the weights at that time."""
    unfinished: int
    """Episodes."""
    complete: bool = False
    """It has been sampled and, where useless groups are replaced, scored."""


class Quota:
    """No group is dropped for its age. A batch waits for the old ones instead, so long responses are all trained."""

    def __init__(self, plan: StreamPlan) -> None:
        self._plan = plan
        self._reserve: deque[Offer] = deque()
        self._live: dict[int, _Group] = {}
        self._rejected: list[int] = []
        self._size = plan.size or 0
        self._version = 0
        self._step = 1
        """The one that the next batch is for."""
        self._last_step = 1

    def demand(self, demand: Demand) -> None:
        self._reserve.extend(demand.offers)
        self._size = self._plan.size or len(self._reserve)
        self._version = demand.version
        self._step = demand.version + 1
        self._last_step = demand.version + demand.batches_left

    def admit(self) -> list[Offer]:
        """The groups to begin now. There must be a place for each in a batch that is trained before it is too old."""
        last_step = min(self._last_step, self._version + 1 + self._plan.max_age)
        most = min(max(self._size, self._plan.in_flight), self._size * (last_step - self._step + 1))
        admitted = []
        while self._reserve and (len(self._live) < most or self._reserve[0].began is not None):
            offer = self._reserve.popleft()
            began = self._version if offer.began is None else offer.began
            self._live[offer.number] = _Group(offer.number, began, len(offer.entries))
            admitted.append(offer)
        return admitted

    def finish_episode(self, number: int) -> bool:
        """Whether its group now waits for a verdict."""
        group = self._live[number]
        group.unfinished -= 1
        if group.unfinished:
            return False
        group.complete = not self._plan.replacements
        return not group.complete

    def judge(self, number: int, useful: bool) -> None:
        if useful or len(self._rejected) == self._plan.replacements:
            self._live[number].complete = True
        else:
            del self._live[number]
            self._rejected.append(number)

    def take(self) -> Batch | None:
        """The oldest complete groups, once there are enough and all the others can still be trained in time."""
        wanted = min(self._size, len(self._live) + len(self._reserve))
        complete = sorted((group.began, group.number) for group in self._live.values() if group.complete)
        if len(complete) < wanted:
            return None
        chosen = {number for _, number in complete[:wanted]}
        others = (group.began for group in self._live.values() if group.number not in chosen)
        if not can_wait(others, self._size, self._step + 1, self._plan.max_age):
            return None
        batch = Batch(sorted(chosen), sorted(self._rejected))
        self._live = {number: group for number, group in self._live.items() if number not in chosen}
        self._rejected = []
        self._step += 1
        return batch


def can_wait(began: Iterable[int], size: int, step: int, max_age: int) -> bool:
    """Whether batches from that step on have a place for groups that began with these versions, the oldest first."""
    waiting = 0
    for version, count in sorted(Counter(began).items()):
        waiting += count
        last_step = version + 1 + max_age
        if waiting > size * (last_step - step + 1):
            return False
    return True
