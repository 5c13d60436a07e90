"""What a spreadsheet adds to a table that a model should not get: decimal commas, and a total at the end."""

import re
from collections.abc import Collection, Iterator

from tp.data.rows import Row

_DECIMAL_COMMA = re.compile(r"\s*-?(?:\d{1,3}(?:\.\d{3})+,\d+|0,\d+|\d+,(?:\d{1,2}|\d{4,}))\s*%?\s*")
_TOTAL = re.compile(
    r"\s*(?:(?:grand |sub)?totals?|sum|average|mean|summe|gesamt(?:ergebnis)?|"
    r"totale?|totaal|somme|итого|合计|总计|合計):?\s*",
    re.IGNORECASE,
)


class SpreadsheetHabits:
    def __init__(self, used: Collection[str]) -> None:
        self._used = used
        self._commas = 0
        self._first_comma = ("", "")
        self._last = Row("", {})

    def see(self, row: Row) -> None:
        self._last = row
        for name, cell in row.values.items():
            if "," in cell and name in self._used and _DECIMAL_COMMA.fullmatch(cell):
                self._first_comma = self._first_comma if self._commas else (row.origin, cell)
                self._commas += 1

    def notes(self) -> Iterator[str]:
        if self._commas:
            origin, cell = self._first_comma
            yield (
                f"{origin}: {self._commas} cell(s) such as {cell!r} seem to have a decimal comma, and would be read as "
                "lists; write numbers with a decimal point, and no point between thousands"
            )
        first_cells = [cell for cell in self._last.values.values() if cell.strip()][:1]
        prompts = [cell for name, cell in self._last.values.items() if name in self._used][:1]
        if label := next(filter(_TOTAL.fullmatch, first_cells + prompts), None):
            yield f"{self._last.origin}: the last row, {label!r}, looks like a total, and is read as data; delete it"
