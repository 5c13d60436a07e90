"""What the first rank is told of a finished game. The episode itself stays where it is."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import Self

from tp.methods.reinforce.match import Match
from tp.methods.reinforce.turn_store import Receipt, TurnStore
from tp.rollout.episode import Episode
from tp.selfplay import Turn


@dataclass(frozen=True)
class Result:
    match: Match
    rewards: list[float]
    """Of each seat."""
    error: str | None
    """Why the game does not count."""
    numbers: list[tuple[str, float]]
    """What it adds to each metric's mean."""
    turns: list[Receipt]
    """The learner's, where they are to be trained on."""
    sample: dict[str, object] | None
    """The whole game, for the few that are logged."""

    @classmethod
    def of(cls, match: Match, episode: Episode, turn_store: TurnStore | None, *, shown: bool) -> Self:
        """With a turn store, the learner's turns are left in it."""
        error = episode.reason if episode.end == "error" else None
        turns = []
        if turn_store and error is None:
            turns = [turn_store.deposit(turn) for seat in match.actors for turn in _turns(match, episode, seat)]
        sample = _sample(match, episode) if shown else None
        return cls(match, episode.rewards, error, [*_numbers(match, episode)], turns, sample)


def _turns(match: Match, episode: Episode, seat: int) -> Iterator[Turn]:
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
            reward=episode.rewards[seat],
            ids=ids[: last + 1].tolist(),
            logprobs=[logprob for *_, logprob in reply],
        )


def _numbers(match: Match, episode: Episode) -> Iterator[tuple[str, float]]:
    yield "episode_errors", episode.end == "error"
    if episode.end == "error":
        return
    rewards = episode.rewards
    yield "reward", fmean(rewards[seat] for seat in match.actors)
    yield from (("game_length", len(episode.turns)), ("unfinished", episode.end != "outcome"))
    yield from ((f"env/{name}", value) for name, value in episode.metrics.items())
    for seat in match.actors:
        lead = rewards[seat] - max(rewards[:seat] + rewards[seat + 1 :], default=0.0)
        for name, happened in (("win_rate", lead > 0), ("draw_rate", lead == 0), ("loss_rate", lead < 0)):
            yield from ((name, happened), (f"seat_{seat}/{name}", happened))
    for turn in episode.turns:
        if turn.seat in match.actors:
            yield from (("invalid_moves", turn.invalid), ("format_failures", not turn.well_formed))
            yield from (("response_length", turn.tokens), ("truncated", turn.truncated))
        else:
            yield "opponent_invalid_moves", turn.invalid


def _sample(match: Match, episode: Episode) -> dict[str, object]:
    failed = episode.end == "error"
    names = [f"{player.name} (learner)" if player.kind == "actor" else player.name for player in match.players]
    return {"game": match.game, "players": ", ".join(names), **episode.transcript()} | {
        "reward": None if failed else fmean(episode.rewards[seat] for seat in match.actors),
        "rewards": None if failed else ", ".join(f"{reward:g}" for reward in episode.rewards),
        "error": episode.reason if failed else None,
    }
