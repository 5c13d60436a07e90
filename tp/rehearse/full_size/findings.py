"""Sets what the ranks did beside the plan, and beside each other."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, zip_longest
from typing import Any

from tp.plan.collective import Collective
from tp.plan.search import Plan
from tp.plan.summary import gib
from tp.plan.workload import GIB

_LEAK_SHARE = 0.01
"""A step may leave this share of its peak behind, and never a GiB."""


@dataclass(frozen=True, kw_only=True)
class Observed:
    rank: int
    peak: int
    """Bytes of tensors, from the start to the end of the step."""
    left: int
    """What the step added to them for good."""
    collectives: Sequence[Collective]


@dataclass(frozen=True)
class Findings:
    plan: Plan
    observed: Sequence[Observed]

    def summary(self) -> dict[str, Any]:
        """``verified`` in `tp plan --json`. Each figure is that of the rank where it is largest."""
        ranks = [
            {
                "rank": one.rank,
                "stage": self._stage(one),
                "peak_gib": gib(one.peak),
                "planned_gib": gib(self._planned(one)),
                "left_gib": gib(one.left),
                "collectives": len(one.collectives),
            }
            for one in self.observed
        ]
        largest = {name: max(rank[name] for rank in ranks) for name in ("peak_gib", "planned_gib", "left_gib")}
        return largest | {"collectives_match": not any(self._mismatches()), "ranks": ranks}

    def failures(self) -> list[str]:
        lines = [f"{mismatch}; the job would hang" for mismatch in self._mismatches()][:1]
        leakiest = max(self.observed, key=lambda one: one.left)
        if leakiest.left >= min(GIB, _LEAK_SHARE * leakiest.peak):
            lines.append(f"rank {leakiest.rank} still holds {leakiest.left / GIB:.3g} GiB of a step after its end")
        fullest = max(self.observed, key=lambda one: one.peak)
        room = (self.plan.memory_model.hardware.memory or 0) - self.plan.memory_model.runtime
        if fullest.peak > room:
            lines.append(
                f"rank {fullest.rank} takes {fullest.peak / GIB:.1f} GiB, and a GPU has {room / GIB:.1f} for tensors; "
                f"take more GPUs, or {self._way_to_shrink()}"
            )
        return lines

    def warnings(self) -> list[str]:
        worst = max(self.observed, key=lambda one: one.peak / self._planned(one))
        excess = worst.peak / self._planned(worst) - 1
        return [f"warning: rank {worst.rank} takes {excess:.1%} more memory than planned"] if excess > 0 else []

    def _way_to_shrink(self) -> str:
        work, choice = self.plan.memory_model.work, self.plan.best.choice
        if not choice.recompute:
            return "set policy.megatron_cfg.activation_checkpointing to true"
        if choice.tokens > work.together * work.length:
            return "lower policy.sequence_packing.train_mb_tokens"
        return "lower policy.max_total_sequence_length"

    def _stage(self, one: Observed) -> int:
        return one.rank // self.plan.best.layout.stage_size

    def _planned(self, one: Observed) -> float:
        memory_model, best = self.plan.memory_model, self.plan.best
        return memory_model.trainer_tensors(
            best.choice, best.layout, memory_model.counts.stage(best.layout, self._stage(one))
        )

    def _mismatches(self) -> Iterator[str]:
        for first, second in combinations(self.observed, 2):
            ours = _shared(first, second.rank)
            theirs = _shared(second, first.rank)
            for channel in sorted(ours.keys() | theirs.keys()):
                for number, (our, their) in enumerate(zip_longest(ours[channel], theirs[channel]), 1):
                    if our != their:
                        yield (
                            f"in their call {number} {channel}, rank {first.rank} has {our or 'nothing'} "
                            f"and rank {second.rank} has {their or 'nothing'}"
                        )
                        break


def _shared(observed: Observed, other: int) -> defaultdict[str, list[str]]:
    """What this rank does together with the other, in words that must be the same on both sides."""
    channels: defaultdict[str, list[str]] = defaultdict(list)
    for call in observed.collectives:
        tensors = " and ".join(f"{count:,} {dtype.removeprefix('torch.')}" for dtype, count in call.tensors[:2])
        if call.operation in ("send", "recv_"):
            if call.peer == other:
                sender, receiver = (observed.rank, other) if call.operation == "send" else (other, observed.rank)
                channels[f"from rank {sender} to rank {receiver}"].append(tensors)
        elif other in call.members:
            name = call.operation.strip("_")
            source = "" if call.peer is None else f" from rank {call.peer}"
            # Each rank sends its own number of tokens to the experts.
            words = name if name == "alltoall_base" else f"{name} of {tensors}{source}"
            channels[f"in group {call.group}, of {len(call.members)} ranks"].append(words)
    return channels
