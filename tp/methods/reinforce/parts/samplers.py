"""The built-in model samplers and action samplers."""

from collections import Counter
from collections.abc import Iterable, Sequence
from random import Random
from statistics import fmean
from typing import Annotated

from pydantic import Field, PositiveInt

from tp.selfplay.base import BaseActionSampler, BaseModelSampler, Checkpoint


class Mirror(BaseModelSampler):
    def keep(self, checkpoints: Sequence[Checkpoint]) -> Iterable[Checkpoint]:
        return ()


class Fixed(Mirror):
    def __init__(self, opponents: Annotated[list[str], Field(min_length=1)]) -> None:
        self._opponents = opponents

    def sample_opponent(self, checkpoints: Sequence[Checkpoint], random: Random) -> str:
        return random.choice(self._opponents)


class Asynchronous(BaseModelSampler):
    def __init__(self, k: PositiveInt = 5) -> None:
        self._k = k

    def sample_opponent(self, checkpoints: Sequence[Checkpoint], random: Random) -> Checkpoint:
        return random.choice(checkpoints[-self._k :])

    def keep(self, checkpoints: Sequence[Checkpoint]) -> Iterable[Checkpoint]:
        return checkpoints[-self._k :]


class WinRate(BaseModelSampler):
    """A frozen opponent, which gives way to the current policy once that wins enough of the last ``window`` games."""

    def __init__(self, threshold: Annotated[float, Field(ge=0, lt=1)] = 0.7, window: PositiveInt = 100) -> None:
        self._threshold, self._window = threshold, window

    def sample_opponent(self, checkpoints: Sequence[Checkpoint], random: Random) -> Checkpoint:
        frozen = list(self.keep(checkpoints))
        wins = self.state.get("wins", [])
        if frozen and (len(wins) < self._window or fmean(wins) <= self._threshold):
            return frozen[0]
        self.state.update(opponent=checkpoints[-1].uid, wins=[])
        return checkpoints[-1]

    def update(self, opponent: str, actor_reward: float, opponent_reward: float) -> None:
        if opponent == self.state.get("opponent"):  # a game may have begun against the one before
            self.state["wins"] = [*self.state["wins"], actor_reward > opponent_reward][-self._window :]

    def keep(self, checkpoints: Sequence[Checkpoint]) -> Iterable[Checkpoint]:
        return [one for one in checkpoints if one.uid == self.state.get("opponent")]


class MajorityVoting(BaseActionSampler):
    def __init__(self, k: Annotated[int, Field(ge=1, le=1024)] = 5) -> None:
        self.samples = k

    def choose(self, actions: Sequence[str | None]) -> int:
        """A format failure has no vote, and of two equals the earlier wins."""
        votes = Counter(action for action in actions if action is not None)
        return actions.index(votes.most_common(1)[0][0]) if votes else 0
