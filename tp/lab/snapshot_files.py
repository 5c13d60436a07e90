"""A snapshot's files: whether they are still as they were submitted, and an archive of them."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from tp.config.node import Place
from tp.errors import InputError
from tp.lab.lab import SNAPSHOT_FILE
from tp.runs.digests import files_under, read_digest

ARCHIVE = "snapshot.zip"
"""In each run of a sweep, so that the run's folder can be passed on without the sweep's."""


@dataclass(frozen=True)
class Edits:
    """Paths in the snapshot."""

    changed: list[str]
    missing: list[str]
    added: list[str]


def digests_of(root: Path) -> dict[str, str]:
    return {name: read_digest(root / name, cached=True).xxh3_128 for name in _submitted_files(root)}


def edits_since(root: Path, digests: Mapping[str, str]) -> Edits:
    """It does not read added files, which may be the large outputs of a custom job."""
    now = set(_submitted_files(root))
    kept = [name for name in digests if name in now]
    return Edits(
        changed=[name for name in kept if read_digest(root / name, cached=True).xxh3_128 != digests[name]],
        missing=[name for name in digests if name not in now],
        added=sorted(now - digests.keys()),
    )


def pack(root: Path, archive: Path) -> None:
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed:
        for name in (SNAPSHOT_FILE, *_submitted_files(root)):
            # An archive takes only UTF-8 names. Any other is spelled out, and `edits_since` then names it.
            packed.write(root / name, name.encode(errors="backslashreplace").decode())


@contextmanager
def at_hand(root: Path, archive: Path) -> Iterator[Path]:
    """The snapshot's own folder or, where only its archive was passed on, a temporary one."""
    if root.exists() or not archive.exists():
        yield root
        return
    with TemporaryDirectory() as scratch:
        unpacked = Path(scratch) / root.name
        _unpack(archive, unpacked)
        yield unpacked


def _unpack(archive: Path, root: Path) -> None:
    try:
        with zipfile.ZipFile(archive) as packed:
            for member in packed.infolist():
                mode = member.external_attr >> 16  # which zipfile does not restore, and a script needs
                Path(packed.extract(member, root)).chmod(mode & 0o777 | 0o600)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{Place(archive)} is damaged ({error}); copy it again") from None


def _submitted_files(root: Path) -> list[str]:
    """A resume rewrites the snapshot's record, and Python adds bytecode."""
    return [name for name in files_under(root) if name != SNAPSHOT_FILE and "__pycache__" not in Path(name).parts]
