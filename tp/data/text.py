"""Opens a file as text, whether or not it is gzipped, in whichever Unicode encoding it was saved."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, TextIO, cast

from tp.data.rows import MOST_CHARACTERS, TOO_LONG
from tp.errors import InputError

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
"""The encodings that a byte order mark stands for."""
_OTHER_KINDS = {
    b"PK\x03\x04": "is a zip archive or an Excel workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook; save it as CSV",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd; unpack it, or use gzip",
    b"\xfd7zXZ": "is compressed with xz; unpack it, or use gzip",
    b"BZh9": "is compressed with bzip2; unpack it, or use gzip",
    b"version https://git-lfs": "is a Git LFS pointer, not the data; run git lfs pull",
}


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as raw:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if raw.peek(2).startswith(b"\x1f\x8b") else raw
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: the gzip file is damaged or cut short ({error}); copy it again") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}") from None


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Every kind of line end reads as a newline. A byte order mark wins over ``encoding``."""
    with open_bytes(path) as raw:
        head = raw.read(256)
        raw.seek(0)
        for magic, problem in _OTHER_KINDS.items():
            if head.startswith(magic):
                raise InputError(f"{path}: {problem}")
        detected = json.detect_encoding(head)
        if not encoding or detected in _MARKED:
            encoding = detected
        try:
            yield io.TextIOWrapper(raw, encoding)
        except UnicodeError:
            line = _undecodable_line(path, encoding)
            name = encoding.removesuffix("-sig").upper()
            raise InputError(
                f"{path}:{line}: is not {name} text; save the file as UTF-8, or name its encoding (the key encoding, "
                "or --encoding), such as cp1252 from Excel"
            ) from None


def read_lines(path: Path, text: TextIO) -> Iterator[str]:
    """From the start. A line that is too long is refused before it is all in memory."""
    text.seek(0)
    for number, line in enumerate(iter(partial(text.readline, MOST_CHARACTERS + 1), ""), 1):
        if len(line) > MOST_CHARACTERS:
            raise InputError(f"{path}:{number}: {TOO_LONG}")
        yield line


def _undecodable_line(path: Path, encoding: str) -> int:
    with open_bytes(path) as raw:
        lines = read_lines(path, io.TextIOWrapper(raw, encoding, errors="replace"))
        return next((number for number, line in enumerate(lines, 1) if "\ufffd" in line), 1)
