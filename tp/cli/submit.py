"""`tp submit` and `tp sweep`."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import click

from tp.cli.live import wait_for_run, wait_for_sweep
from tp.cli.options import absolute_setting, experiment_options, required_profile, warn
from tp.cli.terminal import cell, json_option, print_json
from tp.cluster.profiles import find_profile
from tp.errors import InputError
from tp.lab.lab import Experiment
from tp.launch import grid
from tp.launch.dispatch import Queueing
from tp.launch.submission import Started, Submission
from tp.launch.submit import prepare_run
from tp.launch.sweep import prepare_sweep
from tp.runs.records import EarlyStop

_init_from = click.option(
    "--init-from",
    metavar="RUN[@STEP]",
    help="Start from another run's weights. STEP may be best; it defaults to latest.",
)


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
        elif wait:
            for run in started.runs:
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


def print_started(started: Started, as_json: bool, wait: bool) -> None:
    run = started.runs[0]
    jobs = list(dict.fromkeys(each.launch.job.partition("_")[0] for each in started.runs if each.launch.job))
    if as_json and started.sweep:
        print_json({"sweep": started.sweep, "job": jobs[0], "jobs": jobs, "runs": [each.id for each in started.runs]})
    elif as_json:
        then = {"then": [later.id for later in started.runs[1:]]} if started.runs[1:] else {}
        print_json({"run": run.id, "job": run.launch.job, "dir": str(run.dir), **then})
    elif started.sweep:
        click.echo(f"Submitted {started.sweep}: {len(started.runs)} runs, as Slurm array {', '.join(jobs)}")
        click.echo(f"  tp job status {started.sweep}\n  tp compare {started.sweep}")
    else:
        click.echo(f"Submitted {run.id} as Slurm job {run.launch.job}" if jobs else f"Started {run.id} on this machine")
        if started.expected:
            click.echo(f"  Slurm expects it to start at {started.expected}")
        for later in started.runs[1:]:
            click.echo(f"  then {later.id}, as Slurm job {later.launch.job}")
        if not wait:
            click.echo(f"  tp job status {run.id}\n  tp job logs -f {run.id}")


@click.command()
@experiment_options
@_init_from
@click.option("--no-validate", is_flag=True, help="Skip the checks on the login node.")
@click.option("--rehearse", is_flag=True, help="Submit only if `tp rehearse` passes.")
@click.option("--trace", is_flag=True, help="Save a profiler's trace of steps 2 to 4 in the run's traces/.")
@click.option(
    "--then",
    multiple=True,
    type=click.Choice(["export", "eval"]),
    help="A job to start when the run has completed. May be repeated.",
)
@launching
def submit(
    experiment: Experiment,
    profile: str | None,
    overrides: tuple[str, ...],
    init_from: str | None,
    no_validate: bool,
    rehearse: bool,
    trace: bool,
    then: tuple[str, ...],
    queueing: Queueing,
) -> Submission:
    """Check an experiment, and run it."""
    hardware = find_profile(required_profile(profile, experiment), experiment.lab.root)
    run = prepare_run(
        experiment, hardware, overrides, replace(queueing, trace=trace), init_from, validate=not no_validate
    )
    submission: Submission = run
    if then:
        from tp.results.chain import prepare_chain

        submission = prepare_chain(run, then)
    if rehearse:
        from tp.cli.rehearse import rehearse_before_submitting

        rehearse_before_submitting(run.checked)
    return submission


@click.command()
@experiment_options
@click.option(
    *("-g", "--grid", "axes"),
    multiple=True,
    required=True,
    metavar="KEY=V1,V2",
    help="A key and its values. With --random also uniform(A,B), loguniform(A,B) or randint(A,B).",
)
@click.option("--random", "draws", type=click.IntRange(1), metavar="N", help="Draw N variants instead of taking all.")
@click.option("--seed", type=int, help="The seed of those draws; by default 0.")
@click.option("--max-parallel", type=click.IntRange(1), metavar="N", help="Run at most N at a time.")
@click.option("--early-stop", is_flag=True, help="Stop the runs that fall behind on the method's objective.")
@click.option(
    "--first-rung", type=click.IntRange(1), metavar="STEP", help="The first step at which --early-stop compares runs."
)
@click.option(
    "--keep-one-in", type=click.IntRange(2), metavar="N", help="At each comparison, keep one run in N; default 2."
)
@_init_from
@launching
def sweep(
    experiment: Experiment,
    profile: str | None,
    overrides: tuple[str, ...],
    axes: tuple[str, ...],
    draws: int | None,
    seed: int | None,
    max_parallel: int | None,
    early_stop: bool,
    first_rung: int | None,
    keep_one_in: int | None,
    init_from: str | None,
    queueing: Queueing,
) -> Submission:
    """Run variants of an experiment as one Slurm array. Every variant is checked first."""
    if seed is not None and draws is None:
        raise InputError("--seed is for the draws of --random; a run's own seed is a setting, such as -s grpo.seed=1")
    if (first_rung or keep_one_in) and not early_stop:
        raise InputError("--first-rung and --keep-one-in tune early stopping; add --early-stop")
    swept = {axis.partition("=")[0].strip() for axis in axes}
    if fixed := swept & {override.partition("=")[0].strip() for override in overrides}:
        raise InputError(f"{min(fixed)} is in both -g and -s; keep one")
    variants = [
        dict(absolute_setting(f"{key}={value}", experiment).split("=", 1) for key, value in variant.items())
        for variant in grid.variants(axes, draws, seed or 0)
    ]
    hardware = find_profile(required_profile(profile, experiment), experiment.lab.root)
    return prepare_sweep(
        experiment,
        hardware,
        overrides,
        queueing,
        init_from,
        variants=variants,
        max_parallel=max_parallel,
        early_stop=EarlyStop(first_rung=first_rung, factor=keep_one_in or 2) if early_stop else None,
    )
