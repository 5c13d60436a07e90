"""Moves samples from the ranks that have them to the replicas that compute them, balanced by tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tp.device import world
from tp.trainer.batch import Sample
from tp.trainer.packing import Bundle, assign, bundles


@dataclass(frozen=True)
class Hand:
    """One replica's work."""

    micro_batches: list[list[Bundle]]
    senders: list[list[int]]
    """The rank that each of those bundles came from."""
    tokens: int
    """What all replicas compute together."""


@dataclass(frozen=True)
class Dealer:
    replicas: list[list[int]]
    """The ranks of each data-parallel replica."""
    budget: int
    stages: int
    share: bool

    def deal(self, groups: Sequence[Sequence[Sample]], whole_groups: bool) -> Hand:
        mine = self._bundles(groups, math.inf)
        if not whole_groups:
            # A group is cut to fit a micro-batch, and also where a replica would otherwise be left idle.
            total = sum(world.gather(sum(bundle.size for bundle in mine)))
            mine = self._bundles(groups, min(self.budget, math.ceil(total / len(self.replicas))))
        sizes = world.gather([bundle.size for bundle in mine])
        origins = [(rank, i) for rank, theirs in enumerate(sizes) for i in range(len(theirs))]
        least = min(self.stages, max(1, len(origins) // len(self.replicas)))
        shares = assign([sizes[rank][i] for rank, i in origins], self.budget, len(self.replicas), least)
        outgoing: dict[int, dict[int, Bundle]] = {}
        for ranks, share in zip(self.replicas, shares, strict=True):
            wanted = [origins[number] for numbers in share for number in numbers]
            parcel = {i: mine[i] for rank, i in wanted if rank == world.rank()}
            outgoing |= dict.fromkeys(ranks, parcel)
            if world.rank() in ranks:
                own = [[origins[number] for number in numbers] for numbers in share]
        incoming = world.exchange(outgoing)
        return Hand(
            [[incoming[rank][i] for rank, i in batch] for batch in own],
            [[rank for rank, _ in batch] for batch in own],
            sum(map(sum, sizes)),
        )

    def _bundles(self, groups: Sequence[Sequence[Sample]], budget: float) -> list[Bundle]:
        return [bundle for i, group in enumerate(groups) for bundle in bundles(group, i, budget, self.share)]
