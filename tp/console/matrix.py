"""The matrix of all runs: the grid that shows it, and its cells as JSON, whole or as changes."""

import time
from collections.abc import Iterable
from threading import Lock
from typing import Any, NamedTuple

import orjson
from dash import Dash
from dash_ag_grid import AgGrid
from flask import Flask

from tp.console.index import RunIndex, RunRow
from tp.console.wording import setting_text, unicode

_NOT_FINITE = "NaN"


def mount_grid(server: Flask) -> Dash:
    """An empty grid, which static/matrix.js fills: half a million cells are too many for Dash's own state."""
    grid = Dash(
        __name__,
        server=server,  # type: ignore[arg-type]  # its annotation leaves out the Flask app that it documents
        url_base_pathname="/grid/",
        include_assets_files=False,
        add_log_handler=False,
    )
    grid.layout = AgGrid(
        id="matrix",
        getRowId="params.data.id",
        style={"height": "100%"},
        dashGridOptions={
            "rowHeight": 28,
            "rowBuffer": 3,
            "headerHeight": 44,
            "animateRows": False,
            "enableBrowserTooltips": True,
            "enableCellTextSelection": True,
            "suppressMovableColumns": True,
            "suppressOverlays": ["loading", "noRows", "noMatchingRows"],
        },
    )
    return grid


class _Encoded(NamedTuple):
    row: RunRow | None
    """None once the run has been deleted."""
    version: int
    json: bytes


class Matrix:
    """A row's cells are a list by column number. Columns are only ever added, so an encoded row stays right."""

    def __init__(self, index: RunIndex) -> None:
        self._index = index
        self._lock = Lock()
        # From the clock, so that a page that outlived an earlier console gets everything anew.
        self._first = self._version = self._widened = time.time_ns() // 1000
        self._columns: dict[str, int] = {}
        self._rows: dict[str, _Encoded] = {}

    def changes(self, since: int) -> bytes:
        """All that is newer than the version which the page has."""
        with self._lock:
            whole = not self._first < since <= self._version
            self._update(self._index.rows(thorough=whole))
            news = {name: kept for name, kept in self._rows.items() if whole or kept.version > since}
            return orjson.dumps(
                {
                    "version": self._version,
                    "whole": whole,
                    "columns": list(self._columns) if whole or self._widened > since else None,
                    "rows": [orjson.Fragment(kept.json) for kept in news.values() if kept.row],
                    "gone": [name for name, kept in news.items() if not kept.row],
                }
            )

    def _update(self, rows: Iterable[RunRow]) -> None:
        self._version += 1
        width = len(self._columns)
        present = {row.id: row for row in rows}
        for name in present.keys() | self._rows.keys():
            row = present.get(name)
            kept = self._rows.get(name)
            if not kept or kept.row is not row:
                self._rows[name] = _Encoded(row, self._version, orjson.dumps(self._describe(row)) if row else b"")
        if len(self._columns) > width:
            self._widened = self._version

    def _describe(self, row: RunRow) -> dict[str, Any]:
        named: dict[str, Any] = {
            f"metric:{name}": _NOT_FINITE if value is None else value for name, value in row.latest.items()
        }
        named |= {f"config:{key}": _cell(value) for key, value in row.config.items() if key != "project"}
        placed = {self._columns.setdefault(name, len(self._columns)): value for name, value in named.items()}
        described = {
            "id": row.id,
            "status": row.state,
            "reason": unicode(row.status.reason),
            "alerts": [unicode(alert.finding) for alert in row.progress.alerts or ()],
            "step": _cell(row.progress.step) if row.progress.step is not None else None,
            "total": _cell(row.progress.total) if row.progress.total is not None else None,
            "cells": [placed.get(number) for number in range(max(placed, default=-1) + 1)],
        }
        if row.record is None:
            return described
        facts = row.record.model_dump(include={"project", "experiment", "sweep", "method", "created", "objective"})
        return described | facts | {"profile": row.run.launch.profile, "swept": list(map(unicode, row.record.varied))}


def _cell(value: Any) -> float | str:
    """Numbers stay numbers where JavaScript can hold them. ``null`` is text, since a missing key is another thing."""
    return value if type(value) in (int, float) and abs(value) < 2**53 else setting_text(value)
