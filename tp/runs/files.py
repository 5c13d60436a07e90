"""Reading and writing that is safe on NFS and Lustre: records are replaced by rename, and logs only grow."""

import gzip
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from tp.errors import InputError

FORMAT = 1
_GZIP_LEVEL = 3
"""Training waits for it, and higher levels take far longer for little."""


class Part(BaseModel):
    """Unknown fields are skipped, so that a field can be added without a new format."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Record(Part):
    """A JSON file with one writer."""

    format: int = FORMAT

    @classmethod
    def read(cls, path: Path | str) -> Self | None:
        """None where the file does not exist."""
        try:
            with open(path, "rb") as file:
                text = file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            record = cls.model_validate_json(text)
        except ValidationError:
            raise InputError(f"a damaged record, or one from a newer tp: {path}; restore it, or upgrade tp") from None
        if record.format > FORMAT:
            raise InputError(f"{path} has format {record.format}, from a newer tp; upgrade tp")
        return record

    def write(self, path: Path) -> None:
        replace(path, self.model_dump_json(indent=1) + "\n")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Python names the file where opening it fails, and not where writing does."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def replace(path: Path, content: str | bytes) -> None:
    """A reader sees the old content or the new, never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with naming(path):
            draft.write_bytes(content.encode(errors="surrogateescape") if isinstance(content, str) else content)
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def replace_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    replace(path, _encoded(path, rows))


def append_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """To a JSON Lines file, which is compressed if its name ends in ``.gz``."""
    if path.suffix == ".gz":  # nothing after a torn part of it could be read
        replace(path, (path.read_bytes() if path.exists() else b"") + _encoded(path, rows))
        return
    with naming(path), path.open("a+b") as file:
        # A writer that was killed leaves a torn line, which must not swallow the next one.
        torn = file.tell() > 0 and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
        file.write(b"\n" * torn + _encoded(path, rows))


def _encoded(path: Path, rows: Iterable[dict[str, Any]]) -> bytes:
    lines = "".join(json.dumps(row, default=str) + "\n" for row in rows).encode()
    return gzip.compress(lines, _GZIP_LEVEL, mtime=0) if path.suffix == ".gz" else lines


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The whole lines of a JSON Lines file; none where it does not exist."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            for line in file:
                try:
                    row = json.loads(line)
                except ValueError:
                    continue
                if isinstance(row, dict):
                    yield row
    except FileNotFoundError:
        return
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path} is damaged; restore it, or delete it") from None
