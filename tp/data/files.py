"""Finds data files, and reads the rows of any of them."""

import glob
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from tp.config.schema import Context
from tp.data.jsonfile import read_json
from tp.data.rows import Row
from tp.data.table import read_table
from tp.data.text import open_bytes, open_text
from tp.errors import InputError, suggest

_TABLES = (".csv", ".tsv")
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", *_TABLES)
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


class NoReader(InputError):
    """The library that reads this kind of file is not installed."""


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_files(data_path: str, context: Context) -> list[Path]:
    """The file, the data files anywhere under the folder, or the glob's matches, in the order of their names."""
    path = context.locate(data_path)
    if path.is_file():
        return [path]
    if (path / ".nv-meta").is_dir():
        raise InputError(f"{path} holds Energon shards; SFT reads those with data.backend: energon")
    if path.is_dir():
        found = [path / name for name in glob.glob("**", root_dir=path, recursive=True)]
        if files := sorted(f for f in found if _suffix(f) in _SUFFIXES and f.name not in _NOT_DATA and not f.is_dir()):
            return files
        raise InputError(f"the folder {path} has no file ending in {', '.join(_SUFFIXES)}")
    if path.exists():
        raise InputError(f"{path} is a pipe or a device; save the data in a file")
    for base in (context.folder, context.lab, *context.elsewhere):
        found = [base / name for name in glob.glob(os.path.expanduser(data_path), root_dir=base, recursive=True)]
        if files := sorted(file for file in found if file.is_file()):
            return files
    near = [file.name for file in path.parent.glob("*") if _suffix(file) in _SUFFIXES][:20]
    raise InputError(f"no file matches {path}; {suggest(path.name, near) if near else 'check the path'}")


def read_rows(path: Path, known: Collection[str], notes: list[str], encoding: str | None = None) -> Iterator[Row]:
    """The content decides how a file is read, as names often lie. What is not a row is reported in ``notes``."""
    with open_bytes(path) as raw:
        parquet = raw.read(4) == b"PAR1"
    if parquet or _suffix(path) == ".parquet":
        yield from _read_parquet(path)
        return
    with open_text(path, encoding) as text:
        head = text.read(4096).lstrip()
        text.seek(0)
        if "\0" in head:
            raise InputError(f"{path}: has NUL bytes, so it is not text; tp reads JSONL, JSON, CSV, TSV and Parquet")
        if head.startswith(("{", "[")) and (_suffix(path) not in _TABLES or head[1:].lstrip().startswith(('"', "{"))):
            yield from read_json(path, text)
        elif head and _suffix(path) in (".json", ".jsonl", ".ndjson"):
            line = next(number for number, content in enumerate(text, 1) if content.strip())
            raise InputError(f"{path}:{line}: is not JSON, as it starts with {head[:30]!r}; remove or rename that")
        elif head:
            yield from read_table(path, text, known, notes)


def _read_parquet(path: Path) -> Iterator[Row]:
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise NoReader(f"{path}: reading Parquet needs pyarrow; run: pip install pyarrow") from None
    with open_bytes(path) as raw:
        try:
            # With a buffer, a page is read at a time. Without one, a whole row group is, which may be the file.
            file = ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            rows = (row for batch in file.iter_batches(256, use_threads=False) for row in batch.to_pylist())
            for number, values in enumerate(rows, 1):
                yield Row(f"{path} (row {number})", {name: _without_nulls(cell) for name, cell in values.items()})
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise InputError(f"{path}: is not a whole Parquet file ({' '.join(str(error).split())})") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives an object every key that any object in its column has, so one tool gets another's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
