"""Moves samples from the ranks that have them to the replicas that compute them, balanced by tokens."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from tp.device import world
from tp.trainer.batch import Sample, as_arrays
from tp.trainer.packing import PrefixGroup, assign, cut_group


@dataclass(frozen=True)
class ReplicaBatch:
    """One replica's work."""

    micro_batches: list[list[PrefixGroup]]
    senders: list[list[int]]
    """The rank that each of those prefix groups came from."""

    def send_back(self, numbers: NDArray[np.float32] | None) -> dict[tuple[int, int], NDArray[np.float32]]:
        """Brings a row for each trained token to the rank that has the sample. One rank of a replica gives them.

        Returns this rank's own, by each sample's group and number in it.
        """
        outgoing = defaultdict(list)
        if numbers is not None:
            remaining = numbers
            for prefix_group, sender in zip(chain(*self.micro_batches), chain(*self.senders), strict=True):
                for place, sample in zip(prefix_group.places, prefix_group.samples, strict=True):
                    own, remaining = np.split(remaining, [sample.targets])
                    outgoing[sender].append((place, own))
        return dict(chain(*world.exchange(outgoing).values()))


@dataclass(frozen=True)
class BatchBalancer:
    replicas: list[list[int]]
    """The ranks of each data-parallel replica."""
    budget: int
    stages: int
    share: bool
    branch_tokens: int = 0
    """See `PrefixGroup`."""

    def balance(self, groups: Sequence[Sequence[Sample]], whole_groups: bool) -> ReplicaBatch:
        groups = [[as_arrays(sample) for sample in group] for group in groups]
        mine = self._prefix_groups(groups, math.inf)
        if not whole_groups:
            # A group is cut to fit a micro-batch, and also where a replica would otherwise be left idle.
            total = sum(world.gather(sum(prefix_group.size for prefix_group in mine)))
            mine = self._prefix_groups(groups, min(self.budget, math.ceil(total / len(self.replicas))))
        sizes = world.gather([prefix_group.size for prefix_group in mine])
        origins = [(rank, i) for rank, theirs in enumerate(sizes) for i in range(len(theirs))]
        least = min(self.stages, max(1, len(origins) // len(self.replicas)))
        shares = assign([sizes[rank][i] for rank, i in origins], self.budget, len(self.replicas), least)
        outgoing: dict[int, dict[int, PrefixGroup]] = {}
        for ranks, share in zip(self.replicas, shares, strict=True):
            wanted = [origins[number] for numbers in share for number in numbers]
            parcel = {i: mine[i] for rank, i in wanted if rank == world.rank()}
            outgoing |= dict.fromkeys(ranks, parcel)
            if world.rank() in ranks:
                own = [[origins[number] for number in numbers] for numbers in share]
        incoming = world.exchange(outgoing)
        return ReplicaBatch(
            [[incoming[rank][i] for rank, i in batch] for batch in own],
            [[rank for rank, _ in batch] for batch in own],
        )

    def _prefix_groups(self, groups: Sequence[Sequence[Sample]], budget: float) -> list[PrefixGroup]:
        cuts = (cut_group(group, i, budget, self.share, self.branch_tokens) for i, group in enumerate(groups))
        return list(chain(*cuts))
