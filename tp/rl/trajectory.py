"""A rollout as a method sees it, and its way to the trainer's samples."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tp.data.example import Example
from tp.errors import InputError
from tp.loop.agreement import UNKNOWN_RANK
from tp.rollout.conversation import Trace
from tp.trainer.batch import Sample


@dataclass(eq=False, kw_only=True)
class Trajectory:
    """One response, or one episode. Its tokens are those that the policy sampled, turn after turn."""

    text: str
    """The last reply."""
    reward: float
    """The total, after shaping."""
    parts: Mapping[str, float]
    """Each reward's own value, before its weight."""
    truncated: bool
    trained: bool
    """False where ``overlong_filtering`` keeps it out of every update."""
    extras: dict[str, Any]
    """For the loss: one number, or a number or a row for each token. It starts with ``sampled`` and ``age``."""
    candidates: NDArray[np.int32] | None = None
    """[tokens, k]: set it to get these ids' log-probs in the loss."""
    _traces: Sequence[Trace] = field(repr=False)
    _group: int
    _number: int
    """Its place among all ranks' episodes of the rollout."""
    _weight: float
    """The curriculum's, for its prompt."""

    @cached_property
    def length(self) -> int:
        return sum(len(trace.logprobs) for trace in self._traces)

    @cached_property
    def tokens(self) -> NDArray[np.int32]:
        return np.concatenate([np.asarray(trace.ids)[np.asarray(trace.sampled, bool)] for trace in self._traces])

    @property
    def samples(self) -> list[Sample]:
        """Its whole sequences, with prompts and tools' outputs. There are several where a template rewrites turns."""
        given: dict[str, Any] = {**self.extras, "candidates": self.candidates}
        for name, value in given.items():
            if np.ndim(value) and len(value) != self.length:
                found = f"{name} has {len(value)} values in a trajectory of {self.length} tokens"
                raise InputError(f"{found}; give one for each token, or one number for the trajectory")
        return list(self._samples())

    def _bare_samples(self) -> list[Sample]:
        return [Sample(trace.ids, trace.sampled, routes=trace.routes) for trace in self._traces]

    def _samples(self) -> Iterator[Sample]:
        start = 0
        for trace in self._traces:
            own = slice(start, start + len(trace.logprobs))
            start = own.stop
            extras = {name: value[own] if np.ndim(value) else value for name, value in self.extras.items()}
            rank = UNKNOWN_RANK if trace.rank is None else trace.rank
            extras |= {"rank": rank, "_number": self._number, "_group": self._group, "_weight": self._weight}
            candidates = None if self.candidates is None else self.candidates[own]
            yield Sample(trace.ids, trace.sampled, extras, candidates=candidates, routes=trace.routes)


@dataclass(frozen=True, kw_only=True)
class Group:
    """One prompt's trajectories, without any that a failure left unscored. It has at least one."""

    example: Example
    prompt_tokens: Sequence[int]
    trajectories: list[Trajectory]
    weights: Mapping[str, float]
    """By the names of the parts. A reward is the sum of its parts times these."""
    task: str
    """Its name, which is empty for a row that has none."""


def by_group(trajectories: Iterable[Trajectory]) -> list[list[Trajectory]]:
    """The trainer computes a group's prompt once."""
    groups: dict[int, list[Trajectory]] = {}
    for trajectory in trajectories:
        groups.setdefault(trajectory._group, []).append(trajectory)
    return list(groups.values())
