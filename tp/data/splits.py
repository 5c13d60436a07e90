"""The training and validation rows of a run: sources read, cut and mixed."""

import math
import sys
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import accumulate
from os import environ
from typing import overload

from tp.config.schema import Context
from tp.data.config import DataConfig
from tp.data.example import Example
from tp.data.order import draw, row_at
from tp.data.row_cache import RowCache
from tp.data.source import Source
from tp.data.source_config import SourceConfig, held_out


class Rows(Sequence[Example]):
    """Examples by index, each read when it is asked for."""

    def __init__(self, size: int, read: Callable[[int], Example], *made_of: object) -> None:
        self._size, self._read = size, read
        self.fingerprint = sha256(repr((size, made_of)).encode()).hexdigest()[:16]
        """Equal for the same examples in the same order, wherever their files lie."""

    def __len__(self) -> int:
        return self._size

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        rows = range(self._size)[index]
        return self._read(rows) if isinstance(rows, int) else [self._read(row) for row in rows]


@dataclass(frozen=True)
class Splits:
    train: Rows
    validation: Rows | None
    notes: tuple[str, ...] = ()
    """What was skipped or repeated. Rank 0 has printed these."""


def open_data(config: DataConfig, context: Context, *, seed: int) -> Splits:
    """Reads every row once, so that a broken one stops the job now and not hours later."""
    notes: list[str] = []

    def load(source: SourceConfig) -> Rows:
        cache = RowCache(Source(source, context, config.need))
        notes.extend(cache.notes)
        return Rows(cache.rows, cache.read, cache.fingerprint)

    train = []
    validation = []
    sources = config.sources("train")
    provided = config.validation or any(source.split_validation_size for source in sources.values())
    for key, source in sources.items():
        rows = load(source)
        spare = 0 if provided else min(math.ceil(round(config.holdout * len(rows), 6)), len(rows) - 1)
        if count := held_out(key, source, len(rows)) if source.split_validation_size else spare:
            rows, held = _cut(rows, count, seed if source.seed is None else source.seed)
            validation.append(held)
        train.append(rows)
    validation += [load(source) for source in config.sources("validation").values()]

    sizes = [len(rows) for rows in train]
    if weights := [source.weight for source in sources.values() if source.weight]:
        # The smallest epoch in which the shares are as asked and every row comes at least once.
        scale = max(size / weight for size, weight in zip(sizes, weights, strict=True))
        sizes = [round(scale * weight) for weight in weights]
        for key, rows, size in zip(sources, train, sizes, strict=True):
            if size > len(rows):
                notes.append(f"data.{key}: its weight repeats its {len(rows)} rows to make {size} in each epoch")
    if environ.get("RANK", "0") == "0":
        for note in notes:
            print(note, file=sys.stderr)
    return Splits(
        _join(train, sizes, mixed=bool(weights)),
        # Mixed, because a run may validate on the first rows only.
        _join(validation, [len(rows) for rows in validation], mixed=True) if validation else None,
        tuple(notes),
    )


def _cut(rows: Rows, count: int, seed: int) -> tuple[Rows, Rows]:
    """Holds out one random row from each of ``count`` equal stretches. The rest keep their order."""

    def start(stretch: int) -> int:
        return stretch * len(rows) // count

    def held(stretch: int) -> int:
        return start(stretch) + draw("validation", seed, stretch) % (start(stretch + 1) - start(stretch))

    def kept(index: int) -> int:
        stretch = bisect_right(range(count), index, key=lambda s: start(s) - s) - 1
        return index + stretch + (index + stretch >= held(stretch))

    return (
        Rows(len(rows) - count, lambda i: rows[kept(i)], rows.fingerprint, "kept", seed),
        Rows(count, lambda i: rows[held(row_at(i, count, seed=seed, epoch=0))], rows.fingerprint, "held", seed),
    )


def _join(parts: list[Rows], sizes: list[int], *, mixed: bool) -> Rows:
    if len(parts) == 1:
        return parts[0]
    *starts, total = accumulate(sizes, initial=0)

    def read(index: int) -> Example:
        place = row_at(index, total, seed=0, epoch=-1) if mixed else index
        part = bisect_right(starts, place) - 1
        # Spread evenly, so that a source's last, partial repeat does not favour its first rows.
        return parts[part][(place - starts[part]) * len(parts[part]) // sizes[part]]

    return Rows(total, read, [part.fingerprint for part in parts], sizes, mixed)
