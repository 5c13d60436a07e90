"""Reading a run's files only when they have changed, and only when they are its own."""

import os
import stat
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tp.errors import InputError
from tp.runs.run import Run

_T = TypeVar("_T")
_TICK_NS = 2 * 10**9


class Stamp(NamedTuple):
    inode: int
    changed: int
    size: int
    regular: bool

    @property
    def young(self) -> bool:
        """A folder can change again within one tick of a coarse clock, and keep its stamp."""
        return abs(time.time_ns() - self.changed) < _TICK_NS


def stamp(path: Path | str) -> Stamp | None:
    """None where there is nothing to see. A link is not followed."""
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return Stamp(found.st_ino, found.st_ctime_ns, found.st_size, stat.S_ISREG(found.st_mode))


def own(run: Run, path: Path) -> Path:
    """Whoever can write to a run could link to the viewer's private files, or plant a pipe that never ends."""
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(os.path.realpath(run.dir)):
        raise InputError(f"{path} is a link that leaves the run directory; put a copy there to see it")
    if os.path.exists(real) and not (os.path.isfile(real) or os.path.isdir(real)):
        raise InputError(f"{path} is not a plain file; move it away")
    return real


def read(run: Run, path: Path, reader: Callable[[Run, Path], _T]) -> _T:
    """What ``reader`` last gave for this file or folder, unless that has changed since."""
    seen = stamp(own(run, path))
    memory = _memory(path, reader)
    if seen and not seen.regular and seen.young:
        return reader(run, path)
    kept = memory.get("last")
    if kept is None or kept[0] != seen:
        kept = memory["last"] = (seen, reader(run, path))
    return kept[1]


@lru_cache(maxsize=1024)
def _memory(path: Path, reader: object) -> dict[str, tuple[Stamp | None, Any]]:
    return {}
