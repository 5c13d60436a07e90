"""Metrics in the terminal, as a table and as curves."""

import shutil
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import click

from tp.cli.terminal import cell, print_table
from tp.errors import InputError, suggest
from tp.runs.metrics import Row

key_option = click.option(
    "-k", "--key", "keys", multiple=True, metavar="METRIC", help="A metric, or a pattern: 'val/*'."
)

_MAIN = (
    "train/reward",
    "train/loss",
    "train/grad_norm",
    "train/critic/loss",
    "val/accuracy",
    "val/loss",
    "perf/step_s",
)
_COLOURS = ("blue", "red", "green", "magenta", "cyan", "orange")
_MARKS = "•x+o*#"


def choose(known: Sequence[str], patterns: Sequence[str], objective: str) -> list[str]:
    """The metrics that match; without patterns, the main ones."""
    if not patterns:
        return [name for name in dict.fromkeys([*_MAIN, objective]) if name in known] or list(known[:6])
    chosen = []
    for pattern in patterns:
        matches = [name for name in known if name == pattern or fnmatchcase(name, pattern)]
        if not matches:
            raise InputError(f"no metric matches {pattern}; {suggest(pattern, known)}")
        chosen += matches
    return list(dict.fromkeys(chosen))


def print_steps(rows: Sequence[Row], names: Sequence[str]) -> None:
    print_table(["step", *names], ([row["step"], *(row.get(name) for name in names)] for row in rows))


def print_curve(
    name: str, runs: Mapping[str, Sequence[Row]], bands: Mapping[str, Mapping[int, float]] | None = None
) -> None:
    """One metric, with a line for each run. A single point is no curve, and prints nothing.

    ``bands`` gives each line's half width by step, which is drawn in dots.
    """
    import plotext

    lines = {run: [(row["step"], row[name]) for row in rows if row.get(name) is not None] for run, rows in runs.items()}
    if all(len(points) < 2 for points in lines.values()):
        return
    width = min(shutil.get_terminal_size().columns, 110)
    plotext.clear_figure()
    plotext.theme("clear")
    plotext.limit_size(False, False)
    plotext.plot_size(width, 13)
    plotext.title(cell(name))
    legend = []
    every = [point for points in lines.values() for point in points]
    for index, (run, points) in enumerate(lines.items()):
        colour = _COLOURS[index % len(_COLOURS)]
        mark = _MARKS[index % len(_MARKS)]
        if bands and points:
            for sign in (-1, 1):
                edge = [(step, value + sign * bands[run][step]) for step, value in points]
                plotext.plot(*zip(*_thinned(edge, 2 * width), strict=True), color=colour, marker="·")
                every += edge
        if points:
            steps, values = zip(*_thinned(points, 2 * width), strict=True)
            plotext.plot(steps, values, color=colour, marker=mark if len(lines) > 1 else "braille")
            legend.append(f"{plotext.colorize(mark, colour)} {cell(run)}")
    (first, last), (low, high) = ((min(axis), max(axis)) for axis in zip(*every, strict=True))
    ticks = sorted({round(first + (last - first) * part / 4) for part in range(5)})
    levels = sorted({low + (high - low) * part / 3 for part in range(4)})
    plotext.xticks(ticks, list(map(str, ticks)))
    plotext.yticks(levels, [cell(float(level)).rjust(9) for level in levels])  # its own show 1e-5 as 0.0000100
    click.echo(plotext.build())
    if len(lines) > 1:
        click.echo("   ".join(legend) + "\n")
    for run, rows in runs.items():
        if lost := [row["step"] for row in rows if name in row and row[name] is None]:
            click.echo(f"{cell(run)}: not finite at {len(lost)} step(s) from step {lost[0]}, which are not drawn")


def _thinned(points: list[tuple[int, float]], most: int) -> list[tuple[int, float]]:
    """The lowest and highest point of each stretch, so that a spike stays in sight."""
    if len(points) <= most:
        return points
    size = -(-2 * len(points) // most)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return sorted({pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)})
