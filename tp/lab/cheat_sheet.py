"""The comment at the top of a new experiment's config: the keys that are often changed."""

from typing import Any

from tp.config.keys import value_at
from tp.config.writer import inline
from tp.errors import InputError
from tp.lab.catalogue import default_text, keys
from tp.lab.lab import Experiment
from tp.lab.resolve import resolve

_WIDEST_VALUE = 40


def cheat_sheet(experiment: Experiment) -> str:
    recipe = experiment.recipe
    lines = [
        f"{recipe.name}: {recipe.summary}.",
        f"Write only what differs from the defaults. `tp methods {recipe.name}` lists every key.",
    ]
    often = [key for key in keys(recipe) if key["often"] and ".N." not in key["key"]]
    if often:
        values = _values(experiment)
        rows = [
            (key["key"], _value(key, values), recipe.usual.get(key["key"], ""), key["description"]) for key in often
        ]
        lines += ["", "Keys that are often changed. VALUE is as this file was made; `tp config` shows it after edits."]
        lines += _table([("KEY", "VALUE", "USUAL", "MEANING"), *rows])
    return "".join(f"# {' '.join(line.splitlines())}".rstrip() + "\n" for line in lines)


def _values(experiment: Experiment) -> dict[str, Any]:
    try:
        return resolve(experiment, validate=False).stored
    except InputError:  # such as a base config that the lab lacks, which `tp validate` will report
        return {}


def _value(key: dict[str, Any], values: dict[str, Any]) -> str:
    value = value_at(values, key["key"].split("."), ...)
    if value is ...:
        return default_text(key)
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value = [next(iter(item.values()), None) for item in value]  # each by its first key, which names it
    text = inline(value)
    return text if len(text) <= _WIDEST_VALUE else f"{text[: _WIDEST_VALUE - 1]}…"


def _table(rows: list[tuple[str, str, str, str]]) -> list[str]:
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    return ["  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
