"""The options of every command that submits a job, and what such a command prints."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from tp.cli.live import wait_for_run, wait_for_sweep
from tp.cli.options import warn
from tp.cli.terminal import cell, json_option, print_json
from tp.launch.dispatch import Queueing
from tp.launch.submission import Started, Submission
from tp.runs.status import status


def queueing_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options of every command that submits. The command takes ``queueing``, ``dry_run`` and ``as_json``."""

    @click.option(
        "--time", metavar="LIMIT", help="The time limit, such as 90m or 12:00:00. A training job then requeues."
    )
    @click.option("--partition", help="Slurm's partition, instead of the profile's.")
    @click.option("--account", help="Slurm's account, instead of the profile's.")
    @click.option("--after", metavar="RUN", help="Start only when this run has completed.")
    @click.option("--dry-run", is_flag=True, help="Print the script, and create nothing.")
    @json_option
    @wraps(command)
    def wrapper(after: str | None, **rest: Any) -> None:
        flags = {name: value for name in ("time", "partition", "account") if (value := rest.pop(name)) is not None}
        command(queueing=Queueing(flags=flags, after=after), **rest)

    return wrapper


def launching(command: Callable[..., Submission]) -> Callable[..., None]:
    """For a command that takes ``queueing`` and returns a submission."""

    @click.option("--wait", is_flag=True, help="Show progress until the end, and exit with 1 unless it completes.")
    @queueing_options
    @wraps(command)
    def wrapper(dry_run: bool, wait: bool, as_json: bool, **rest: Any) -> None:
        submission = command(**rest)
        warn(submission.warnings)
        if dry_run:
            print_dry_run(submission, as_json)
            return
        started = submission.start(attached=wait)
        warn(started.notices)
        print_started(started, as_json, wait)
        if wait and started.sweep:
            wait_for_sweep(started.sweep, started.runs)
            each = len(started.then) // len(started.runs)
            for number, run in enumerate(started.then):
                if status(started.runs[number // each]).state == "completed":  # and was not stopped early
                    wait_for_run(run)
        elif wait:
            for run in (*started.runs, *started.then):
                wait_for_run(run)

    return wrapper


def print_dry_run(submission: Submission, as_json: bool) -> None:
    if as_json:
        variants = {"variants": submission.variants} if submission.variants else {}
        print_json({"script": submission.script, **variants})
        return
    click.echo(submission.script, nl=False)
    for index, variant in enumerate(submission.variants):
        settings = " ".join(f"{key}={value}" for key, value in variant.items())
        click.echo(f"# {index}: {cell(settings)}")
    for name in submission.later:
        click.echo(f"# then {name}, as a job of its own")


def print_started(started: Started, as_json: bool, wait: bool) -> None:
    run = started.runs[0]
    jobs = list(dict.fromkeys(each.launch.job.partition("_")[0] for each in started.runs if each.launch.job))
    then = {"then": [later.id for later in started.then]} if started.then else {}
    if as_json and started.sweep:
        runs = [each.id for each in started.runs]
        print_json({"sweep": started.sweep, "job": jobs[0], "jobs": jobs, "runs": runs, **then})
    elif as_json:
        print_json({"run": run.id, "job": run.launch.job, "dir": str(run.dir), **then})
    elif started.sweep:
        click.echo(f"Submitted {started.sweep}: {len(started.runs)} runs, as Slurm array {', '.join(jobs)}")
        if started.then:
            click.echo(f"  then {len(started.then)} more jobs, each when its run has completed")
        click.echo(f"  tp job status {started.sweep}\n  tp compare {started.sweep}")
    else:
        click.echo(f"Submitted {run.id} as Slurm job {run.launch.job}" if jobs else f"Started {run.id} on this machine")
        if started.expected:
            click.echo(f"  Slurm expects it to start at {started.expected}")
        for later in started.then:
            click.echo(f"  then {later.id}, as Slurm job {later.launch.job}")
        if not wait:
            click.echo(f"  tp job status {run.id}\n  tp job logs -f {run.id}")
