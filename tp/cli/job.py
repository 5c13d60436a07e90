"""`tp job`: follow and control runs."""

import sys
import time
from dataclasses import asdict
from typing import get_args

import click

from tp.cli import status as report
from tp.cli.curves import choose, key_option, print_curve, print_steps
from tp.cli.options import absolute_setting, profile_option, warn
from tp.cli.queueing import launching
from tp.cli.runs import find, find_run, members, run_argument, store
from tp.cli.samples import samples
from tp.cli.terminal import cell, json_option, plain, print_json, print_table
from tp.errors import InputError
from tp.lab.lab import Lab
from tp.lab.snapshot import Snapshot
from tp.launch import control
from tp.launch.dispatch import Queueing
from tp.launch.resume import prepare_resume
from tp.launch.submission import Submission
from tp.launch.verify import verify_run
from tp.runs import cleanup
from tp.runs.follow import Tail, watch
from tp.runs.metrics import metrics_faults, read_metrics
from tp.runs.status import State, status, statuses
from tp.runs.store import Sweep


@click.group()
def job() -> None:
    """Follow and control runs.

    RUN is a run's id, a unique start of it, its folder, or an experiment's name for its latest run.
    """


@job.command()
@click.argument("experiment", required=False)
@click.option("--state", "states", multiple=True, type=click.Choice(get_args(State)), help="Only runs in this state.")
@click.option("--project", help="Only runs of this project.")
@json_option
def ls(experiment: str | None, states: tuple[str, ...], project: str | None, as_json: bool) -> None:
    """List runs, the newest last. A name limits it to an experiment or a sweep."""
    runs = store().runs()
    rows = [report.summary(run, found) for run, found in zip(runs, statuses(runs), strict=True)]
    rows = [row for row in rows if experiment is None or experiment in (row.get("experiment"), row.get("sweep"))]
    rows = [row for row in rows if (not states or row["state"] in states) and project in (None, row.get("project"))]
    if as_json:
        print_json(rows)
    elif rows:
        report.print_runs(rows)
    else:
        click.echo("No run matches." if runs else "No runs yet; start one with `tp submit`.")


@job.command("status")
@run_argument
@json_option
def show_status(name: str, as_json: bool) -> None:
    """Say how a run or a sweep stands, and why it waits or ended."""
    if isinstance(found := find(name), Sweep):
        report.print_sweep(found, as_json)
    else:
        report.print_run(found, store(name).argument_for(found), as_json)


@job.command()
@run_argument
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the run ends, across restarts.")
@click.option("-n", "--lines", type=click.IntRange(0), help="Start with only the last N lines.")
@json_option
def logs(name: str, follow: bool, lines: int | None, as_json: bool) -> None:
    """Print a run's log."""
    run = find_run(name)
    if as_json and follow:
        raise InputError("--json prints the log once, as a list of lines; drop it or -f")
    if as_json:
        print_json("".join(Tail(run.log, lines).read()).splitlines())
        return
    if not run.log.exists():
        found = status(run)
        click.echo(plain(f"{run.id} has no log; it is {found.state}: {found.reason}"), err=True)
    tail = Tail(run.log, lines)

    def flush() -> None:
        for text in tail.read():
            click.echo(plain(text), nl=False)

    flush()
    if follow:
        for _ in watch(run):
            flush()
        time.sleep(0.5)  # the log's last line comes just after the record
        flush()


@job.command()
@run_argument
@key_option
@click.option(
    "-n", "--last", type=click.IntRange(0), default=10, show_default=True, help="Rows in the table; 0 is all."
)
@click.option("--plot/--no-plot", default=True, help="Draw curves above the table.")
@json_option
def metrics(name: str, keys: tuple[str, ...], last: int, plot: bool, as_json: bool) -> None:
    """Show a run's metrics. The JSON has every step."""
    run = find_run(name)
    rows = read_metrics(run.dir)
    warn([f"warning: {fault}" for fault in metrics_faults(run.dir)])
    known = list(dict.fromkeys(key for row in rows for key in row if key != "step"))
    names = choose(known, keys if rows else (), run.record.objective)
    if as_json:
        print_json([{key: row[key] for key in ("step", *names) if key in row} for row in rows] if keys else rows)
        return
    if not rows:
        click.echo(f"{run.id} has no metrics; it is {status(run).state}.")
        return
    if plot:
        for metric in names:
            print_curve(metric, {run.id: rows})
    print_steps([row for row in rows if any(key in row for key in names)][-last:], names)
    if others := [key for key in known if key not in names and not keys]:
        click.echo(cell(f"More with -k: {' '.join(sorted(others))}"))


job.add_command(samples)


@job.command()
@click.argument("names", metavar="RUN...", nargs=-1, required=True)
@click.option("--now", is_flag=True, help="Do not let it finish its step and save.")
@json_option
def stop(names: tuple[str, ...], now: bool, as_json: bool) -> None:
    """Stop runs or sweeps. A running job saves a checkpoint first, and `tp job resume` goes on from it."""
    runs = members([*map(find, names)])
    active = set(control.stop(runs, now=now))
    found = control.await_ends(runs, 60)
    if as_json:
        rows = [report.summary(run, state) for run, state in zip(runs, found, strict=True)]
        print_json(rows[0] if len(rows) == 1 else rows)
        return
    for run, state in zip(runs, found, strict=True):
        if state.active:
            click.echo(f"{run.id} stops once its step is saved; `tp job stop --now {run.id}` ends it at once")
        else:
            click.echo(f"{run.id} {state.state}" if run in active else f"{run.id} had already ended ({state.state})")


@job.command()
@run_argument
@profile_option("Other hardware; by default the run's last.")
@click.option("-s", "--set", "settings", multiple=True, metavar="KEY=VALUE", help="Change a setting from here on.")
@click.option("--accept-changes", is_flag=True, help="Go on though the model, tokenizer or data has changed.")
@launching
def resume(
    name: str, profile: str | None, settings: tuple[str, ...], accept_changes: bool, queueing: Queueing
) -> Submission:
    """Go on with a run from its last checkpoint. For a sweep, go on with its unfinished runs."""
    found = find(name)
    if settings:
        experiment = Snapshot.read((found.dir if isinstance(found, Sweep) else found.home) / "snapshot").experiment()
        settings = tuple(absolute_setting(setting, experiment) for setting in settings)
    return prepare_resume(Lab.of_runs(name), found, profile, settings, queueing, accept_changes=accept_changes)


@job.command()
@run_argument
@json_option
def verify(name: str, as_json: bool) -> None:
    """Check a run's checkpoints and inputs against their digests. It exits with 1 where any differs."""
    results = list(verify_run(find_run(name)))
    is_sound = all(result.result != "failed" for result in results)
    if as_json:
        print_json({"sound": is_sound, "checks": [asdict(result) for result in results]})
    else:
        print_table(["CHECK", "RESULT", "DETAIL"], ([one.name, one.result, one.detail] for one in results))
    if not is_sound:
        sys.exit(1)


@job.command()
@click.argument("names", metavar="[RUN]...", nargs=-1)
@click.option("--state", "states", multiple=True, type=click.Choice(["completed", "failed", "stopped"]))
@click.option("--checkpoints", is_flag=True, help="Keep the runs, and delete all checkpoints but the latest and best.")
@click.option("--dry-run", is_flag=True, help="Only show what would go.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
def clean(names: tuple[str, ...], states: tuple[str, ...], checkpoints: bool, dry_run: bool, yes: bool) -> None:
    """Delete ended runs, after showing them and asking.

    It takes the named runs or sweeps, or those in a --state. With neither, it takes the failed and stopped runs that
    have no checkpoint.
    """
    from rich.filesize import decimal

    named = members([*map(find, names)]) if names else None
    found = cleanup.find_deletable(store(), named, states, only_checkpoints=checkpoints)
    warn(found.spared)
    doomed = found.deletable
    if not doomed:
        click.echo("Nothing to delete.")
        return
    print_table(["PATH", "WHAT", "SIZE"], ([str(item.path), item.what, decimal(item.bytes)] for item in doomed))
    total = decimal(sum(item.bytes for item in doomed))
    if dry_run or not (yes or _confirm(f"Delete these ({total}) for good?")):
        click.echo("Nothing was deleted.")
        return
    cleanup.delete(doomed)
    click.echo(f"Deleted {total}.")


def _confirm(question: str) -> bool:
    try:
        return click.confirm(question)
    except click.Abort:
        if sys.stdin.isatty():
            raise
        raise InputError("nothing was deleted, since nobody answered; add --yes to delete without asking") from None
