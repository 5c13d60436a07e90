"""`tp compare`."""

from collections.abc import Sequence

import click

from tp.cli.compare_groups import compare_groups
from tp.cli.curves import choose, key_option, print_curve
from tp.cli.options import warn
from tp.cli.runs import find, members
from tp.cli.terminal import exact, json_option, metric_cell, print_json, print_table
from tp.runs import compare as comparison
from tp.runs.compare import ComparedRun
from tp.runs.metrics import metrics_faults, read_metrics
from tp.runs.store import Sweep


@click.command()
@click.argument("names", metavar="RUN...", nargs=-1, required=True)
@key_option
@click.option("--plot", is_flag=True, help="Also draw the curves; for a sweep, those of the best six runs.")
@click.option(
    "--group-by",
    multiple=True,
    metavar="KEY",
    help="Give mean and spread of the runs that agree in this setting. May be repeated; `none` is one group of all.",
)
@json_option
def compare(
    names: tuple[str, ...], keys: tuple[str, ...], group_by: tuple[str, ...], plot: bool, as_json: bool
) -> None:
    """Show how runs differ in settings and metrics. The runs of a sweep are ranked."""
    found = [find(name) for name in names]
    entries = comparison.compare(members(found))
    known = list(dict.fromkeys(name for entry in entries for name in entry.metrics))
    objective = next((entry.run.record.objective for entry in entries if not entry.status.damaged), "")
    if group_by:
        metrics = choose(known, keys, objective) if keys else [objective]
        compare_groups(entries, group_by, metrics, plot=plot, as_json=as_json)
        return
    if rank := any(isinstance(item, Sweep) for item in found) or len(entries) > 4:
        entries = comparison.ranked(entries)
    if as_json:
        print_json([_summary(entry) for entry in entries])
        return
    settings = list(dict.fromkeys(key for entry in entries for key in entry.config))
    if rank:
        _print_ranking(entries, settings, choose(known, keys, objective) if keys else [objective])
    else:
        _print_side_by_side(entries, settings, choose(known, keys, objective) if keys else sorted(known))
    if plot:
        rows = {entry.run.id: read_metrics(entry.run.dir) for entry in entries[:6]}
        warn([f"warning: {fault}" for entry in entries[:6] for fault in metrics_faults(entry.run.dir)])
        for name in choose(known, keys, objective):
            print_curve(name, rows)


def _summary(entry: ComparedRun) -> dict[str, object]:
    return {
        "run": entry.run.id,
        "state": entry.status.state,
        "reason": entry.status.reason,
        "step": entry.step,
        "objective": entry.objective,
        "ranked": entry.is_ranked,
        "config": entry.config,
        "metrics": entry.metrics,
    }


def _print_ranking(entries: Sequence[ComparedRun], settings: list[str], metrics: list[str]) -> None:
    rows = [
        [
            place if entry.is_ranked else None,
            entry.run.id,
            entry.status.state,
            entry.step,
            *(metric_cell(entry.metrics, name) for name in metrics),
            *(exact(entry.config.get(key)) for key in settings),
            "stopped early" if entry.status.pruned else "",
        ]
        for place, entry in enumerate(entries, 1)
    ]
    print_table(["#", "RUN", "STATE", "STEP", *metrics, *settings, ""], rows)


def _print_side_by_side(entries: Sequence[ComparedRun], settings: list[str], metrics: list[str]) -> None:
    rows: list[Sequence[object]] = [
        ["state", *(entry.status.state for entry in entries)],
        ["step", *(entry.step for entry in entries)],
        *([key, *(exact(entry.config.get(key)) for entry in entries)] for key in settings),
        [""] * (len(entries) + 1),
        *([name, *(metric_cell(entry.metrics, name) for entry in entries)] for name in metrics),
    ]
    print_table(["", *(entry.run.id for entry in entries)], rows)
    if len(entries) > 1 and not settings:
        click.echo("Their settings are the same.")
