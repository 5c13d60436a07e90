"""Self-play's part of a checkpoint: the league in ``selfplay.json``, and the buffer in a file from each rank.

A checkpoint that later gets the games in flight gets both anew, in the folder of those games.
In format 1 the buffer's turns stand in ``selfplay.json`` too.
"""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from tp.device import world
from tp.errors import InputError
from tp.methods.reinforce.turn_store import share
from tp.selfplay import Turn

_FILE, _FORMAT = "selfplay.json", 2


def is_written(checkpoint: Path) -> bool:
    return world.from_first((checkpoint / _FILE).exists(), world.size())


def write(checkpoint: Path, league: dict[str, Any] | None, turns: Sequence[Turn]) -> None:
    """Every rank gives its share of the buffer, and the first the league."""
    lengths = world.gather(len(turns))
    checkpoint.mkdir(exist_ok=True)
    if turns:
        _write_lines(_part(checkpoint, world.rank()), map(vars, turns))
    if league:
        _write_lines(checkpoint / _FILE, [{"format": _FORMAT} | league | {"buffer_parts": lengths}])


def read(checkpoint: Path) -> tuple[dict[str, Any], list[Turn]]:
    """The league on the first rank, and on each its share of the buffer, however many ranks wrote that."""
    league = json.loads((checkpoint / _FILE).read_bytes()) if world.rank() == 0 else {}
    version, lengths = world.from_first((league.get("format", 0), league.get("buffer_parts", [])), world.size())
    if version > _FORMAT:
        raise InputError(f"{checkpoint} was written by a newer tp; upgrade tp to read it")
    turns = _handed_out(league.pop("buffer", [])) if version == 1 else _read_share(checkpoint, lengths)
    return league, [Turn(**turn) for turn in turns]


def _handed_out(turns: list[Any]) -> list[Any]:
    shares = {rank: [turns[place] for place in share(len(turns), rank)] for rank in range(world.size())}
    return world.exchange(shares if world.rank() == 0 else {})[0]


def _read_share(checkpoint: Path, lengths: Sequence[int]) -> Iterator[Any]:
    own = share(sum(lengths), world.rank())
    for part, (length, start) in enumerate(zip(lengths, accumulate(lengths, initial=0), strict=False)):
        first = max(0, own.start - start)
        if first < (last := min(length, own.stop - start)):
            yield from _read_lines(_part(checkpoint, part), first, last)


def _part(checkpoint: Path, rank: int) -> Path:
    return checkpoint / f"buffer-{rank}.jsonl"


def _read_lines(path: Path, first: int, last: int) -> list[Any]:
    try:
        with path.open("rb") as file:
            if len(rows := [*map(json.loads, islice(file, first, last))]) == last - first:
                return rows
    except (FileNotFoundError, ValueError):
        pass
    raise InputError(f"{path} is missing or damaged; move {path.parent.name} out of that folder")


def _write_lines(path: Path, rows: Iterable[Any]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
        file.flush()
        os.fsync(file.fileno())
