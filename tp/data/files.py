"""Finds data files, and reads the rows of any of them."""

import glob
from collections.abc import Collection, Iterator
from pathlib import Path

from tp.config.schema import Context
from tp.data.arrow import read_arrow, read_parquet, saved_files
from tp.data.jsonfile import read_json
from tp.data.rows import Row
from tp.data.table import read_table
from tp.data.text import open_bytes, open_text, read_lines
from tp.errors import InputError, suggest

_TABLES = (".csv", ".tsv")
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", *_TABLES)
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_files(data_path: str, context: Context, split: str | None = None) -> list[Path]:
    """The file, the data files anywhere under the folder, or the glob's matches, in the order of their names.

    ``split`` chooses in a folder where the ``datasets`` library has saved several.
    """
    path = context.locate(data_path)
    if path.is_file():
        return [path]
    if saved := saved_files(path, split or "train"):
        return saved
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
        found = [base / name for name in glob.glob(context._moved(data_path), root_dir=base, recursive=True)]
        if files := sorted(file for file in found if file.is_file()):
            return files
    near = [file.name for file in path.parent.glob("*") if _suffix(file) in _SUFFIXES][:20]
    raise InputError(f"no file matches {path}; {suggest(path.name, near) if near else 'check the path'}")


def read_rows(path: Path, known: Collection[str], notes: list[str], encoding: str | None = None) -> Iterator[Row]:
    """The content decides how a file is read, as names often lie. What is not a row is reported in ``notes``."""
    with open_bytes(path) as raw:
        magic = raw.read(4)
    if magic == b"PAR1" or _suffix(path) == ".parquet":
        yield from read_parquet(path)
        return
    if _suffix(path) == ".arrow":
        yield from read_arrow(path)
        return
    with open_text(path, encoding) as text:
        head = text.read(4096).lstrip()
        text.seek(0)
        if "\0" in head:
            raise InputError(f"{path}: has NUL bytes, so it is not text; tp reads JSONL, JSON, CSV, TSV and Parquet")
        if head.startswith(("{", "[")) and (_suffix(path) not in _TABLES or head[1:].lstrip().startswith(('"', "{"))):
            yield from read_json(path, text)
        elif head and _suffix(path) in (".json", ".jsonl", ".ndjson"):
            line = next(number for number, content in enumerate(read_lines(path, text), 1) if content.strip())
            raise InputError(f"{path}:{line}: is not JSON, as it starts with {head[:30]!r}; remove or rename that")
        elif head:
            yield from read_table(path, text, known, notes)
