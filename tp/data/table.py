"""Rows of CSV and TSV, as spreadsheets and people write them."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from tp.data.rows import MOST_CHARACTERS, MOST_COLUMNS, TOO_LONG, Row, column_name, too_wide
from tp.data.spreadsheets import SpreadsheetHabits
from tp.data.text import read_lines
from tp.errors import InputError

_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 30
_HEAD = 1 << 16


def read_table(path: Path, text: TextIO, known: Collection[str], notes: list[str]) -> Iterator[Row]:
    """``known`` are the names of the columns that are used. They tell the header from a title above it."""
    habits = SpreadsheetHabits(known)
    for row in _read_cells(path, text, known, notes):
        habits.see(row)
        yield row
    notes.extend(habits.notes())


def _read_cells(path: Path, text: TextIO, known: Collection[str], notes: list[str]) -> Iterator[Row]:
    csv.field_size_limit(MOST_CHARACTERS)
    skip, dialect = _find_header(_head(read_lines(path, text)), known)
    lines = read_lines(path, text)
    if above := sum(bool(line.strip(f"{_DELIMITERS} \n")) for line in islice(lines, skip)):
        notes.append(f"{path}: {above} line(s) above the header on line {skip + 1} are not read")
    records = csv.reader(lines, strict=True, **dialect)
    line = skip + 1
    header = None
    width = 0
    repeats = 0
    try:
        for cells in records:
            origin = f"{path}:{line}"
            line = skip + records.line_num + 1
            if len(cells) > MOST_COLUMNS:
                raise InputError(too_wide(origin, len(cells)))
            if header is None:
                header = _header(origin, cells)
                width = max((place for place, name in enumerate(header, 1) if name), default=0)
            elif not "".join(cells).strip().strip("\x1a"):
                continue
            elif len(cells[0]) < 100 and column_name(cells[0]) == header[0] and [*map(column_name, cells)] == header:
                repeats += 1
            else:
                yield _row(origin, header[:width], cells, dialect["delimiter"])
    except csv.Error as error:
        unclosed = f'a quoted cell is not closed properly ({error}); write a " inside a cell as ""'
        raise InputError(f"{path}:{line}: {TOO_LONG if 'field limit' in str(error) else unclosed}") from None
    if repeats:
        notes.append(f"{path}: {repeats} repeat(s) of the header are not read")


def _head(lines: Iterator[str]) -> str:
    head = ""
    while len(head) < _HEAD and (line := next(lines, "")):
        head += line[: 4 * _HEAD]
    return head


def _find_header(head: str, known: Collection[str]) -> tuple[int, dict[str, Any]]:
    """How many lines stand above the header, and the dialect in which it has the most known names."""
    lines = head.split("\n")

    def merit(candidate: tuple[int, str]) -> tuple[int, int]:
        cells = next(csv.reader([lines[candidate[0]]], delimiter=candidate[1], skipinitialspace=True), [])
        names = {column_name(cell) for cell in cells} - {""}
        # Among lines with no known name, the first with several cells; a later one has them by chance.
        return len(names.intersection(known)), min(len(names), 2)

    skip, delimiter = max(((i, d) for i in range(min(len(lines), _HEADER_WITHIN)) for d in _DELIMITERS), key=merit)
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in lines[skip]}
    if delimiter == "\t" and _has_bare_quotes(lines[skip:]):
        dialect["quoting"] = csv.QUOTE_NONE
    return skip, dialect


def _has_bare_quotes(lines: list[str]) -> bool:
    """Scripts often write TSV by joining with tabs, and then a quotation mark means nothing."""
    if len({line.count("\t") for line in lines if line.strip()}) > 1:
        return False
    try:
        list(csv.reader(StringIO("\n".join(lines)), delimiter="\t", strict=True))
    except csv.Error:
        return True
    return False


def _header(origin: str, cells: list[str]) -> list[str]:
    names = [column_name(cell) for cell in cells]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{origin}: the header has the column {twice[0]!r} twice; rename one")
    return names


def _row(origin: str, header: list[str], cells: list[str], delimiter: str) -> Row:
    width = len(header)
    if len(cells) < width or "".join(cells[width:]).strip():
        fix = f"put quotes around a cell that holds {delimiter!r} or a line break"
        return Row(origin, {}, f"has {len(cells)} cell(s) where the header has {width}; {fix}")
    # A column without a name is the index that pandas writes, or an empty margin.
    return Row(origin, {name: cell for name, cell in zip(header, cells, strict=False) if name})
