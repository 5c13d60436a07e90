"""Which rows of a source are held out for validation."""

from array import array
from collections import Counter
from collections.abc import Sequence

from tp.data.order import draw
from tp.data.row_cache import RowCache

_BUCKET_BITS = 8
_SHIFT = 64 - _BUCKET_BITS


def by_row(rows: int, count: int, seed: int) -> Sequence[int]:
    """One random row from each of ``count`` equal stretches."""

    def held(stretch: int) -> int:
        start, stop = stretch * rows // count, (stretch + 1) * rows // count
        return start + draw("validation", seed, stretch) % (stop - start)

    return array("I", map(held, range(count)))


def by_prompt(cache: RowCache, count: int, seed: int) -> Sequence[int]:
    """The rows of the prompts with the lowest keys: ``count`` or a few more, and never those of all prompts.

    So the choice follows from the prompts alone, and not from their order in the file.
    """
    mask = draw("validation", seed)
    buckets = Counter((key ^ mask) >> _SHIFT for key in cache.prompt_keys())
    last_bucket, before = _reaching(buckets, count)
    keys = Counter(key ^ mask for key in cache.prompt_keys() if (key ^ mask) >> _SHIFT == last_bucket)
    last_key, others = _reaching(keys, count - before)
    takes_all = before + others + keys[last_key] == cache.rows
    limit = last_key if takes_all else last_key + 1
    return array("I", (row for row, key in enumerate(cache.prompt_keys()) if key ^ mask < limit))


def _reaching(counts: Counter[int], wanted: int) -> tuple[int, int]:
    """The lowest key at which the counts add up to so many, and the sum of those below it."""
    below = 0
    *lower, highest = sorted(counts)
    for key in lower:
        if below + counts[key] >= wanted:
            return key, below
        below += counts[key]
    return highest, below
