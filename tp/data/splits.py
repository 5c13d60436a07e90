"""The training and validation rows of a run: sources read, cut and mixed."""

import math
import sys
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import accumulate
from os import environ
from typing import Any, overload

from tp.config.schema import Context
from tp.data import holdout
from tp.data.config import DataConfig
from tp.data.example import Example
from tp.data.order import row_at
from tp.data.row_cache import RowCache
from tp.data.source import Source
from tp.data.source_config import SourceConfig, held_out
from tp.errors import InputError

_Caches = dict[str, RowCache]
_RowNumbers = dict[str, Sequence[int]]
"""Both by the source's key."""
_LABELS = {"row": ("kept", "held"), "prompt": ("kept prompts", "held prompts")}
"""They are part of the fingerprint that checkpoints hold."""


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
    """What was skipped, repeated or doubted."""
    kinds: tuple[Example, ...] = ()
    """A row of each build that occurs. What can encode these is likely to encode all."""
    is_whole: bool = True
    """Whether every row was read in full. On the login node, a large source is skimmed."""
    epoch_rows: int | None = None
    """Those of the job's own reading, as far as that can be told."""


def open_data(config: DataConfig, context: Context, *, seed: int) -> Splits:
    """Reads every row once, so that a broken one stops the job now and not hours later. Rank 0 prints the notes."""
    splits = _split(config, lambda source: RowCache(Source(source, context, config.need)), seed)
    if environ.get("RANK", "0") == "0":
        for note in splits.notes:
            print(note, file=sys.stderr)
    return splits


def skim_data(config: DataConfig, context: Context, *, seed: int, known: dict[str, Any] | None = None) -> Splits:
    """In a few seconds, however large it is. ``known`` keeps what has been read, for the next call."""
    known = {} if known is None else known
    validation = list(config.sources("validation").values())
    watched: set[str] = set()

    def read(settings: SourceConfig) -> RowCache:
        source = Source(settings, context, config.need)
        key = repr((source.identity(), validation))
        if key not in known:
            skimmer = source.skim(set() if settings in validation else watched)
            known[key] = RowCache(source), skimmer.leads
        cache: RowCache = known[key][0]
        if settings in validation:
            watched.update(known[key][1])
        return cache

    return _split(config, read, seed)


def _split(config: DataConfig, read: Callable[[SourceConfig], RowCache], seed: int) -> Splits:
    sources = config.sources("train")
    separate = [read(source) for source in config.sources("validation").values()]
    caches = {key: read(source) for key, source in sources.items()}
    everything = [*caches.values(), *separate]
    notes = [note for cache in everything for note in cache.notes]

    by_prompt = config.split_by == "prompt"
    seeds = {key: (0 if by_prompt else seed) if source.seed is None else source.seed for key, source in sources.items()}
    held = {key: _held_rows(config, key, caches[key], seeds[key], notes) for key in sources}
    untrained = _with_other_sources_prompts(caches, held) if by_prompt and len(sources) > 1 else held
    train = [_kept(key, caches[key], untrained[key], config.split_by, seeds[key]) for key in sources]
    validation = [_held(caches[key], held[key], config.split_by, seeds[key]) for key in sources if held[key]]
    validation += [Rows(cache.rows, cache.read, cache.fingerprint) for cache in separate]
    if separate or not by_prompt:
        notes += _overlap(caches, untrained, separate, counts_held=not by_prompt)

    weights = [source.weight for source in sources.values() if source.weight]
    sizes = _shares([len(rows) for rows in train], weights)
    # Of skimmed rows, as large a part is trained on as of the others.
    full = [round(len(rows) * (one.total or 0) / one.rows) for rows, one in zip(train, caches.values(), strict=True)]
    is_counted = all(cache.total for cache in caches.values())
    for key, rows, size in zip(sources, full, _shares(full, weights), strict=True) if is_counted else ():
        if size > rows:
            notes.append(f"data.{key}: its weight repeats its {rows} rows to make {size} in each epoch")
    return Splits(
        _join(train, sizes, mixed=bool(weights)),
        # Mixed, because a run may validate on the first rows only.
        _join(validation, [len(rows) for rows in validation], mixed=True) if validation else None,
        tuple(notes),
        tuple(cache.read(row) for cache in everything for row in cache.kinds),
        is_whole=all(cache.total == cache.rows for cache in caches.values()),
        epoch_rows=sum(_shares(full, weights)) if is_counted else None,
    )


def _shares(sizes: list[int], weights: list[float]) -> list[int]:
    """The smallest epoch in which the shares are as asked and every row comes at least once."""
    if not weights:
        return sizes
    scale = max(size / weight for size, weight in zip(sizes, weights, strict=True))
    return [round(scale * weight) for weight in weights]


def _held_rows(config: DataConfig, key: str, cache: RowCache, seed: int, notes: list[str]) -> Sequence[int]:
    """In order."""
    sources = config.sources("train")
    source = sources[key]
    if source.split_validation_size:
        total = cache.total or max(cache.rows, 2 * int(source.split_validation_size))
        count = held_out(key, source, total) * cache.rows // total
    elif config.validation or any(other.split_validation_size for other in sources.values()):
        count = 0
    else:
        count = min(math.ceil(round(config.holdout * cache.rows, 6)), cache.rows - 1)
    if not count:
        return ()
    if config.split_by == "row":
        return holdout.by_row(cache.rows, count, seed)
    held = holdout.by_prompt(cache, count, seed)
    if not held:
        notes.append(f"data.{key}: all rows have one prompt, so none is held out; see input_key, or data.split_by")
    return held


def _with_other_sources_prompts(caches: _Caches, held: _RowNumbers) -> _RowNumbers:
    """A prompt that one source holds out is not trained on in another."""
    barred = {caches[key].prompt_key(row) for key, rows in held.items() for row in rows}
    if not barred:
        return held
    return {
        key: array("I", (row for row, prompt in enumerate(cache.prompt_keys()) if prompt in barred))
        for key, cache in caches.items()
    }


def _overlap(caches: _Caches, untrained: _RowNumbers, separate: list[RowCache], counts_held: bool) -> list[str]:
    held = Counter(caches[key].prompt_key(row) for key, rows in untrained.items() for row in rows)
    validated = Counter(prompt for cache in separate for prompt in cache.prompt_keys())
    if counts_held:
        validated += held
    found = Counter(prompt for cache in caches.values() for prompt in cache.prompt_keys() if prompt in validated)
    leaked = sum(validated[prompt] for prompt in found - held)
    if not leaked:
        return []
    fix = "remove them from one side" if separate else "set data.split_by to prompt"
    return [f"{leaked:,} of the {validated.total():,} validation rows have a prompt that is also trained on; {fix}"]


def _kept(key: str, cache: RowCache, untrained: Sequence[int], split_by: str, seed: int) -> Rows:
    """They keep their order."""
    whole = Rows(cache.rows, cache.read, cache.fingerprint)
    if not untrained:
        return whole
    if len(untrained) == cache.rows:
        raise InputError(f"data.{key}: all of its prompts are held out by another source; remove it")

    def read(index: int) -> Example:
        return cache.read(index + bisect_right(range(len(untrained)), index, key=lambda i: untrained[i] - i))

    return Rows(cache.rows - len(untrained), read, whole.fingerprint, _LABELS[split_by][0], seed)


def _held(cache: RowCache, held: Sequence[int], split_by: str, seed: int) -> Rows:
    """Shuffled, because a run may validate on the first rows only."""
    whole = Rows(cache.rows, cache.read, cache.fingerprint)

    def read(index: int) -> Example:
        return cache.read(held[row_at(index, len(held), seed=seed, epoch=0)])

    return Rows(len(held), read, whole.fingerprint, _LABELS[split_by][1], seed)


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
