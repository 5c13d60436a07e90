"""What is logged of games: rates for each kind and seat, and a few whole games."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev

from tp.methods.reinforce.match import Match
from tp.methods.reinforce.result import Result


def metrics(results: Sequence[Result]) -> dict[str, float]:
    """Over all games, and for each kind. One that failed counts in ``episode_errors`` alone."""
    values: dict[str, list[float]] = defaultdict(list)
    for result in results:
        for name, value in result.numbers:
            values[f"{result.match.game}/{name}"].append(value)
            if "/" not in name:
                values[name].append(value)
    found = {name: fmean(some) for name, some in values.items()}
    for name, some in values.items():
        if name.rpartition("/")[2] == "reward" and len(some) > 1:
            found[f"{name}_ci95"] = 1.96 * stdev(some) / len(some) ** 0.5
    return found | {"games": len(results)}


def shown(matches: Sequence[Match], most: int) -> Iterator[bool]:
    """For each, whether it is among the first few of its kind."""
    seen = Counter[str]()
    for match in matches:
        seen[match.game] += 1
        yield seen[match.game] <= most


def samples(results: Sequence[Result], split: str, most: int) -> Iterator[dict[str, object]]:
    """The first few games of each kind, over all rounds."""
    for result, first in zip(results, shown([result.match for result in results], most), strict=True):
        if first and result.sample:
            yield {"split": split} | result.sample
