"""Rows of Parquet, and of the Arrow files that the ``datasets`` library saves."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tp.data.rows import MOST_CHARACTERS, MOST_COLUMNS, TOO_LONG, Row, too_wide
from tp.data.text import open_bytes
from tp.errors import InputError, suggest


class NoReader(InputError):
    """The library that reads this kind of file is not installed."""


def saved_files(folder: Path, split: str) -> list[Path]:
    """The files of a folder from ``save_to_disk``, without the caches that may lie among them. Others have none."""
    try:
        if (folder / "dataset_dict.json").is_file():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            if split not in splits:
                raise InputError(f"{folder} has no split {split}; set split, and {suggest(split, splits)}")
            folder = folder / split
        if not ((folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
            return []
        files = [folder / file["filename"] for file in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{folder}: the record of its files is damaged; save the data set again") from None
    if missing := [file for file in files if not file.is_file()]:
        raise InputError(f"{missing[0]} is missing; copy the whole folder, or save the data set again")
    return files


def read_parquet(path: Path) -> Iterator[Row]:
    with _explained(path, "Parquet"), open_bytes(path) as raw:
        from pyarrow.parquet import ParquetFile

        # With a buffer, a page is read at a time. Without one, a whole row group is, which may be the file.
        file = ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            if group.total_byte_size > MOST_CHARACTERS * max(1, group.num_rows):
                raise InputError(f"{path}: {TOO_LONG}")
        yield from _rows(path, file.schema_arrow, file.iter_batches(256, use_threads=False))


def read_arrow(path: Path) -> Iterator[Row]:
    with _explained(path, "Arrow"), open_bytes(path) as raw:
        from pyarrow.ipc import open_stream

        batches = open_stream(raw)
        yield from _rows(path, batches.schema, batches)


@contextmanager
def _explained(path: Path, kind: str) -> Iterator[None]:
    try:
        import pyarrow
    except ImportError:
        raise NoReader(f"{path}: reading {kind} needs pyarrow; run: pip install pyarrow") from None
    try:
        yield
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise InputError(f"{path}: is not a whole {kind} file ({' '.join(str(error).split())})") from None


def _rows(path: Path, schema: Any, batches: Iterable[Any]) -> Iterator[Row]:
    if len(schema) > MOST_COLUMNS:
        raise InputError(too_wide(str(path), len(schema)))
    for number, values in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        yield Row(f"{path} (row {number})", {name: _without_nulls(cell) for name, cell in values.items()})


def _without_nulls(value: Any) -> Any:
    """Arrow gives an object every key that any object in its column has, so one tool gets another's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
