"""Reading and writing that is safe on NFS and Lustre: records are replaced by rename, and logs only grow."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from tp.errors import InputError

FORMAT = 1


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


def replace(path: Path, text: str) -> None:
    """A reader sees the old text or the new, never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with naming(path):
            draft.write_text(text, encoding="utf-8", errors="surrogateescape")
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def append_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with naming(path), path.open("a+b") as file:
        # A writer that was killed leaves a torn line, which must not swallow the next one.
        torn = file.tell() > 0 and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
        file.write(b"\n" * torn + "".join(json.dumps(row, default=str) + "\n" for row in rows).encode())


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The whole lines of a JSON Lines file; none where it does not exist."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return
    with file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if isinstance(row, dict):
                yield row
