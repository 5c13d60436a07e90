"""What is logged of games: rates for each kind and seat, and a few whole games."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev

from tp.methods.reinforce.match import Match
from tp.rollout.episode import Episode


def metrics(results: Sequence[tuple[Match, Episode]]) -> dict[str, float]:
    """Over all games, and for each kind. One that failed counts in ``episode_errors`` alone."""
    values: dict[str, list[float]] = defaultdict(list)
    for match, episode in results:
        for name, value in _numbers(match, episode):
            values[f"{match.game}/{name}"].append(value)
            if "/" not in name:
                values[name].append(value)
    found = {name: fmean(some) for name, some in values.items()}
    for name, some in values.items():
        if name.rpartition("/")[2] == "reward" and len(some) > 1:
            found[f"{name}_ci95"] = 1.96 * stdev(some) / len(some) ** 0.5
    return found | {"games": len(results)}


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


def samples(results: Sequence[tuple[Match, Episode]], split: str, most: int) -> Iterator[dict[str, object]]:
    """The first few games of each kind."""
    shown = Counter[str]()
    for match, episode in results:
        shown[match.game] += 1
        if shown[match.game] <= most:
            failed = episode.end == "error"
            names = [player.name + " (learner)" * (player.kind == "actor") for player in match.players]
            yield {"split": split, "game": match.game, "players": ", ".join(names), **episode.transcript()} | {
                "reward": None if failed else fmean(episode.rewards[seat] for seat in match.actors),
                "rewards": None if failed else ", ".join(f"{reward:g}" for reward in episode.rewards),
                "error": episode.reason if failed else None,
            }
