"""The built-in reward transformations."""

from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import Annotated

from pydantic import Field, FiniteFloat

from tp.selfplay.base import BaseFinalTransformation, BaseSamplingTransformation, BaseStepTransformation, Turn


class RoleAdvantage(BaseFinalTransformation):
    """Subtracts a moving average of what that seat earns in that game."""

    def __init__(self, tau: Annotated[float, Field(gt=0, lt=1)] = 0.001) -> None:
        self._tau = tau

    def transform(self, reward: float, game: str, seat: int) -> float:
        role = f"{game}/{seat}"
        self.state[role] = baseline = (1 - self._tau) * self.state.get(role, 0.0) + self._tau * reward
        return float(reward - baseline)


class _Bonus(BaseStepTransformation):
    def __init__(self, reward: FiniteFloat = 0.0, penalty: FiniteFloat = -0.1) -> None:
        self._reward, self._penalty = reward, penalty


class FormatReward(_Bonus):
    def transform(self, turn: Turn) -> float:
        return turn.reward + (self._reward if turn.well_formed else self._penalty)


class InvalidMovePenalty(_Bonus):
    def transform(self, turn: Turn) -> float:
        return turn.reward + (self._penalty if turn.invalid else self._reward)


class NormalizeByEnv(BaseSamplingTransformation):
    def __init__(self, z_score: bool = False) -> None:
        self._z_score = z_score

    def transform(self, turns: Sequence[Turn]) -> list[float]:
        rewards = {game: [turn.reward for turn in turns if turn.game == game] for game in {turn.game for turn in turns}}
        means = {game: fmean(some) for game, some in rewards.items()}
        scales = {game: pstdev(some) + 1e-8 if self._z_score else 1.0 for game, some in rewards.items()}
        return [(turn.reward - means[turn.game]) / scales[turn.game] for turn in turns]
