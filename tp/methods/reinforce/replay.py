"""From a finished game to advantages: the three stages of reward transformations, and the buffer between them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from random import Random
from typing import Any

from tp.config.schema import Context
from tp.methods.reinforce.components import BufferConfig
from tp.methods.reinforce.match import Match
from tp.rollout.episode import Episode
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

    def add(self, match: Match, episode: Episode, random: Random) -> int:
        """Returns how many turns the game gave."""
        turns = []
        for seat in match.actors:
            reward = episode.rewards[seat]
            for transformation in self._stages["final"].values():
                reward = float(transformation.transform(reward, match.game, seat))
            for turn in _turns(match, episode, seat, reward):
                for transformation in self._stages["step"].values():
                    turn = replace(turn, reward=float(transformation.transform(turn)))
                turns.append(turn)
        self.buffer.add(turns, random)
        return len(turns)

    def take(self, count: int, random: Random, *, jitter: bool = False) -> list[Turn]:
        """Their rewards are the advantages. ``jitter`` is for a random model, which earns the same each time."""
        turns = self.buffer.take(count, random)
        turns = [replace(turn, reward=turn.reward + jitter * i / 1000) for i, turn in enumerate(turns)]
        for transformation in self._stages["sampling"].values():
            rewards = transformation.transform(turns)
            turns = [replace(turn, reward=float(reward)) for turn, reward in zip(turns, rewards, strict=True)]
        return turns


def _turns(match: Match, episode: Episode, seat: int, reward: float) -> Iterator[Turn]:
    """Where a sequence holds several replies, each becomes a sample that has the earlier ones as its context."""
    own = [turn for turn in episode.turns if turn.seat == seat]
    tokens = (
        (trace.ids, at, logprob)
        for trace in episode.traces[seat]
        for at, logprob in zip((at for at, sampled in enumerate(trace.sampled) if sampled), trace.logprobs, strict=True)
    )
    for number, turn in enumerate(own):
        reply = list(islice(tokens, turn.tokens))
        ids, last, _ = reply[-1]
        yield Turn(
            game=match.game,
            episode=match.number,
            seat=seat,
            turns_left=len(own) - 1 - number,
            iteration=match.iteration,
            text=turn.text,
            well_formed=turn.well_formed,
            invalid=turn.invalid,
            reward=reward,
            ids=ids[: last + 1],
            logprobs=[logprob for *_, logprob in reply],
        )
