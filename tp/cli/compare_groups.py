"""`tp compare --group-by`."""

from collections.abc import Sequence
from dataclasses import asdict

import click

from tp.cli.curves import print_curve
from tp.cli.options import warn
from tp.cli.terminal import cell, exact, print_json, print_table
from tp.errors import InputError, suggest
from tp.runs.compare import ComparedRun, comparable
from tp.runs.metrics import read_metrics
from tp.runs.seeds import RunGroup, Spread, band, grouped, is_seed

_MOST_CURVES = 4


def compare_groups(
    entries: Sequence[ComparedRun], typed: Sequence[str], metrics: Sequence[str], *, plot: bool, as_json: bool
) -> None:
    varying = list(dict.fromkeys(key for entry in entries for key in entry.config))
    shared = list(dict.fromkeys(key for entry in entries for key in entry.shared))
    names = [name.strip() for several in typed for name in several.split(",")]
    keys = [_key(name, varying, shared) for name in names if name != "none"]
    groups = grouped(entries, keys)
    warn(_doubts(entries, groups, [key for key in varying if not is_seed(key)]))
    if as_json:
        print_json([_summary(group, metrics, with_curves=plot) for group in groups])
        return
    rows = [
        [
            place if group.is_ranked else None,
            *map(exact, group.settings.values()),
            f"{len(group.completed)} of {len(group.entries)}",
            *(_in_words(group, name) for name in metrics),
        ]
        for place, group in enumerate(groups, 1)
    ]
    print_table(["#", *keys, "COMPLETED", *metrics], rows)
    click.echo("Mean ± standard deviation (lowest to highest), of the completed runs' last values.")
    if not plot:
        return
    for name in metrics:
        bands = {_label(group): _band(group, name) for group in groups[:_MOST_CURVES]}
        means = {label: [{"step": step, name: one.mean} for step, one in own.items()] for label, own in bands.items()}
        widths = {label: {step: one.std or 0 for step, one in own.items()} for label, own in bands.items()}
        print_curve(name, means, widths)


def _key(name: str, varying: Sequence[str], shared: Sequence[str]) -> str:
    """The end of a key will do, as ``lr``. Of several that end so, it means the one that varies."""
    if name in (*varying, *shared):
        return name
    like = [key for key in varying if key.endswith(f".{name}")] or [key for key in shared if key.endswith(f".{name}")]
    if len(like) > 1:
        raise InputError(f"--group-by {name}: that is the end of {' and '.join(like)}; type more of it")
    if not like:
        hint = suggest(name, varying) if varying else "their settings are the same"
        raise InputError(f"--group-by {name}: these runs have no such key (`none` is one group of all); {hint}")
    return like[0]


def _doubts(entries: Sequence[ComparedRun], groups: Sequence[RunGroup], others: Sequence[str]) -> list[str]:
    lines = [f"warning: {one.run.id} is left out: {one.status.reason}" for one in entries if one.status.damaged]
    for key in others:
        if any(len({comparable(entry.config.get(key)) for entry in group.entries}) > 1 for group in groups):
            lines.append(f"note: runs of one group also differ in {key}; --group-by {key} keeps them apart")
    return lines


def _band(group: RunGroup, metric: str) -> dict[int, Spread]:
    runs = (read_metrics(entry.run.dir) for entry in group.completed)
    return band({row["step"]: row[metric] for row in rows if row.get(metric) is not None} for rows in runs)


def _label(group: RunGroup) -> str:
    return " ".join(f"{key.rpartition('.')[2]}={cell(exact(value))}" for key, value in group.settings.items()) or "all"


def _in_words(group: RunGroup, metric: str) -> str | None:
    parts = []
    if spread := group.spread(metric):
        parts.append(_spread_in_words(spread))
    if count := group.diverged(metric):
        parts.append(f"NaN in {count}")
    return ", and ".join(parts) or None


def _spread_in_words(spread: Spread) -> str:
    if spread.std is None:
        return cell(spread.mean)
    return f"{cell(spread.mean)} ± {spread.std:.2g} ({cell(spread.min)} to {cell(spread.max)})"


def _summary(group: RunGroup, metrics: Sequence[str], *, with_curves: bool) -> dict[str, object]:
    spreads = {name: group.spread(name) for name in metrics}
    summary: dict[str, object] = {
        "config": group.settings,
        "runs": [entry.run.id for entry in group.entries],
        "completed": len(group.completed),
        "ranked": group.is_ranked,
        "not_finite": {name: group.diverged(name) for name in metrics},
        "metrics": {name: spread and asdict(spread) for name, spread in spreads.items()},
    }
    if with_curves:
        bands = {name: _band(group, name).items() for name in metrics}
        summary["curves"] = {name: [{"step": step, **asdict(one)} for step, one in own] for name, own in bands.items()}
    return summary
