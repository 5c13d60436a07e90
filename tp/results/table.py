"""An evaluation's results as a table of sets by checkpoints."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from tp.runs.evaluations import Figures, ScoredSet
from tp.runs.files import Part, Record

Cell = tuple[float, float, float]
"""A figure, and the ends of its 95% interval."""
FILE = "table.json"


class TableRow(Part):
    set: str
    metric: str
    cells: tuple[Cell, ...]


class Table(Record):
    """``table.json`` in the evaluation's own directory."""

    columns: tuple[str, ...]
    rows: tuple[TableRow, ...]

    @classmethod
    def of(cls, by_column: Mapping[str, Sequence[ScoredSet]]) -> Self:
        """Every checkpoint has the same sets, in the same order. A row is a figure that has an interval."""
        first = next(iter(by_column.values()))
        columns: dict[str, list[Figures]] = {"base": [one.base for one in first]} if first[0].base else {}
        columns |= {column: [one.figures for one in sets] for column, sets in by_column.items()}
        rows = []
        for number, scored in enumerate(first):
            each = [figures[number] for figures in columns.values()]
            for metric in [name for name in scored.figures if all(f"{name}_low" in figures for figures in each)]:
                cells = tuple(tuple(figures[metric + end] for end in ("", "_low", "_high")) for figures in each)
                rows.append(TableRow.model_validate({"set": scored.label, "metric": metric, "cells": cells}))
        return cls(columns=tuple(columns), rows=tuple(rows))

    def save(self, folder: Path) -> None:
        self.write(folder / FILE)
        (folder / "table.md").write_text(self.markdown(), encoding="utf-8")
        (folder / "table.csv").write_text(self.csv(), encoding="utf-8")

    def in_words(self) -> list[tuple[str, ...]]:
        """With its header. Figures are in percent."""
        rows = [(row.set, row.metric, *map(_in_percent, row.cells)) for row in self.rows]
        return [("set", "metric", *self.columns), *rows]

    def markdown(self) -> str:
        header, *rows = ([re.sub(r"[\\|*_`<\[]", r"\\\g<0>", cell) for cell in row] for row in self.in_words())
        rule = ["---", "---", *["--:"] * len(self.columns)]
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))

    def csv(self) -> str:
        """With shares from 0 to 1, unrounded."""
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(["set", "metric", *(column + end for column in self.columns for end in ("", " low", " high"))])
        for row in self.rows:
            name = f"'{row.set}" if row.set.startswith(("=", "+", "-", "@")) else row.set  # or a spreadsheet runs it
            writer.writerow([name, row.metric, *(number for cell in row.cells for number in cell)])
        return text.getvalue()


def _in_percent(cell: Cell) -> str:
    return "{:.1f} ({:.1f} to {:.1f})".format(*(100 * number for number in cell))
