"""From a finished game to advantages: the three stages of reward transformations, and the buffer between them."""

from collections.abc import Sequence
from random import Random
from typing import Any

from tp.config.schema import Context
from tp.methods.reinforce.components import BufferConfig
from tp.methods.reinforce.result import Result
from tp.methods.reinforce.turn_store import rewarded
from tp.selfplay import BaseBuffer, Turn


class Replay:
    def __init__(self, config: BufferConfig, context: Context) -> None:
        self.buffer: BaseBuffer = config.build(context)
        self._stages = {
            stage: {name: one.build(context) for name, one in entries.items()}
            for stage, entries in config.reward_transformations
        }

    @property
    def parts(self) -> dict[str, Any]:
        staged = {f"{stage}.{name}": one for stage, entries in self._stages.items() for name, one in entries.items()}
        return {"replay_buffer": self.buffer} | staged

    def add(self, result: Result, played: Sequence[Turn], random: Random) -> None:
        """``played`` are the learner's turns in that game."""
        turns = []
        for seat in result.match.actors:
            reward = result.rewards[seat]
            for transformation in self._stages["final"].values():
                reward = float(transformation.transform(reward, result.match.game, seat))
            for turn in (rewarded(one, reward) for one in played if one.seat == seat):
                for transformation in self._stages["step"].values():
                    turn = rewarded(turn, float(transformation.transform(turn)))
                turns.append(turn)
        self.buffer.add(turns, random)

    def take(self, count: int, random: Random, *, jitter: bool = False) -> list[Turn]:
        """Their rewards are the advantages. ``jitter`` is for a random model, which earns the same each time."""
        turns = self.buffer.take(count, random)
        turns = [rewarded(turn, turn.reward + jitter * i / 1000) for i, turn in enumerate(turns)]
        for transformation in self._stages["sampling"].values():
            rewards = transformation.transform(turns)
            turns = [rewarded(turn, float(reward)) for turn, reward in zip(turns, rewards, strict=True)]
        return turns
