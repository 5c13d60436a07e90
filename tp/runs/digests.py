"""Sizes and digests of files. XXH3 is much faster than any disk. It finds damage, and does not stop forgery."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_128

_STRETCH = 4 << 20


@dataclass(frozen=True)
class Digest:
    bytes: int
    xxh3_128: str


class Digester:
    """Takes a file's bytes as they are written."""

    def __init__(self) -> None:
        self._hash = xxh3_128()
        self._bytes = 0

    def update(self, data: memoryview | bytes) -> None:
        self._hash.update(data)
        self._bytes += len(data)

    def digest(self) -> Digest:
        return Digest(self._bytes, self._hash.hexdigest())


def read_digest(path: Path, beat: Callable[[], object] = lambda: None, *, cached: bool = False) -> Digest:
    """Unless ``cached``, the storage answers, and not this machine's memory."""
    digester = Digester()
    with path.open("rb", buffering=0) as file:
        if not cached:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        while stretch := file.read(_STRETCH):
            digester.update(stretch)
            beat()
    return digester.digest()


def files_under(folder: Path) -> list[str]:
    """As relative paths. A link to a folder is not followed."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted(str(path.relative_to(folder)) for path in paths if path.is_file())


def size_faults(folder: Path, digests: Mapping[str, Digest]) -> Iterator[str]:
    """A sentence for each file that is missing or cut. It reads none."""
    for name, digest in digests.items():
        try:
            size = (folder / name).stat().st_size
        except FileNotFoundError:
            yield f"{folder / name} is missing"
            continue
        if size != digest.bytes:
            yield f"{folder / name} has {size:,} bytes, and was written with {digest.bytes:,}"


def faults(folder: Path, digests: Mapping[str, Digest], beat: Callable[[], object]) -> Iterator[str]:
    """A sentence for each file that is not as it was written."""
    for name, digest in digests.items():
        if wrong_size := list(size_faults(folder, {name: digest})):
            yield from wrong_size
        elif read_digest(folder / name, beat) != digest:
            yield f"{folder / name} has other bytes than were written"
