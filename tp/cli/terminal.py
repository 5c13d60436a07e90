"""Printing about runs. Logs, completions and errors come from models and users, so they are shown as plain text."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")

_COLOURS = {"pending": "yellow", "running": "cyan", "completed": "green", "failed": "red", "stopped": "magenta"}


def plain(text: str) -> str:
    """Drops colour codes, and shows any other control character instead of sending it to the terminal."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", text).replace("\r\n", "\n").replace("\r", "\n")
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else " ".join(plain(text).split())


def metric_cell(metrics: Mapping[str, float | None], name: str) -> float | str | None:
    """A metric's value for a cell. One that was not finite is stored as None, and must not look absent."""
    return "NaN" if name in metrics and metrics[name] is None else metrics.get(name)


def exact(setting: Any) -> Any:
    """A setting is not rounded, or two that differ could look alike."""
    return repr(setting) if isinstance(setting, float) else setting


def coloured(state: str) -> str:
    return click.style(state, fg=_COLOURS[state.strip()])


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, default=str))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Nothing is cut or wrapped, so an id can be copied and a row can be grepped."""
    table = [list(map(cell, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines: list[str] = []
    for row in table:
        cells = (text.ljust(width) for text, width in zip(row, widths, strict=True))
        painted = (
            coloured(text) if name == "STATE" and lines else text for name, text in zip(header, cells, strict=True)
        )
        lines.append("  ".join(painted).rstrip())
    click.echo("\n".join([click.style(lines[0], bold=True), *lines[1:]]))


def print_fields(fields: Iterable[tuple[str, str | None]]) -> None:
    shown = [(name, text) for name, text in fields if text]
    width = max(len(name) for name, _ in shown) + 2
    for name, text in shown:
        body = coloured(text) if name == "state" else plain(text).replace("\n", "\n" + " " * width)
        click.echo(click.style(name.ljust(width), dim=True) + body)
