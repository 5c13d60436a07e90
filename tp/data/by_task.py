"""Rows sorted by the task that their source has given them."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, zip_longest

from tp.data.example import Example
from tp.data.splits import Rows


def by_task(rows: Rows) -> dict[str, Rows]:
    """Each keeps its order. It reads every row."""
    places: dict[str, list[int]] = defaultdict(list)
    for place, example in enumerate(rows):
        places[example._task].append(place)
    return {name: _picked(rows, own) for name, own in sorted(places.items())}


def first_of_each_task(rows: Rows, most: int | None) -> Rows:
    """The tasks take turns. A small set would vanish from the first rows of all."""
    each = [own[:most] for own in by_task(rows).values()]
    examples: Sequence[Example] = list(filter(None, chain(*zip_longest(*each))))
    return Rows(len(examples), examples.__getitem__, rows.fingerprint, most)


def _picked(rows: Rows, places: Sequence[int]) -> Rows:
    return Rows(len(places), lambda index: rows[places[index]], rows.fingerprint, places[0])
