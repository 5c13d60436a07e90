"""`tp submit` and `tp sweep`."""

from collections.abc import Sequence
from dataclasses import replace

import click

from tp.cli.forecast import choice_in_words, compare_sizes, response_tokens_option
from tp.cli.options import absolute_setting, experiment_options, required_profile, warn
from tp.cli.queueing import launching
from tp.cluster.profiles import find_profile
from tp.errors import InputError
from tp.lab.lab import Experiment
from tp.launch import grid
from tp.launch.dispatch import Queueing
from tp.launch.preflight import CheckedRun
from tp.launch.sizes import first_to_finish, is_range
from tp.launch.submission import Submission
from tp.launch.submit import prepare_run
from tp.launch.sweep import prepare_sweep
from tp.runs.records import EarlyStop

_init_from = click.option(
    "--init-from",
    metavar="RUN[@STEP]",
    help="Start from another run's weights. STEP may be best, or init for those it began from; by default latest.",
)


_then = click.option(
    "--then",
    multiple=True,
    metavar="export|'eval …'",
    help="A job to start when the run has completed. eval takes the options of `tp eval`. May be repeated.",
)


def _chained(first: Submission, runs: Sequence[CheckedRun], then: tuple[str, ...]) -> Submission:
    if not then:
        return first
    from tp.cli.evaluate import follower
    from tp.results.chain import prepare_chain

    variants = [run.resolved for run in runs]
    return prepare_chain(first, variants, [follower(text, variants[0]) for text in dict.fromkeys(then)])


@click.command()
@experiment_options
@_init_from
@click.option("--no-validate", is_flag=True, help="Skip the checks on the login node.")
@click.option("--rehearse", is_flag=True, help="Submit only if `tp rehearse` passes.")
@click.option("--trace", is_flag=True, help="Save a profiler's trace of steps 2 to 4 in the run's traces/.")
@response_tokens_option
@_then
@launching
def submit(
    experiment: Experiment,
    profile: str | None,
    overrides: tuple[str, ...],
    init_from: str | None,
    no_validate: bool,
    rehearse: bool,
    trace: bool,
    response_tokens: int | None,
    then: tuple[str, ...],
    queueing: Queueing,
) -> Submission:
    """Check an experiment, and run it. Of a range such as h200:8..64 it takes the size that should finish first."""
    spec = required_profile(profile, experiment)
    if is_range(spec):
        _, sizes = compare_sizes(experiment, spec, overrides, queueing, response_tokens, validate=not no_validate)
        chosen = first_to_finish(sizes)
        warn([choice_in_words(sizes, chosen)])
        spec = chosen.profile.spec
    run = prepare_run(
        experiment,
        find_profile(spec, experiment.lab.root),
        overrides,
        replace(queueing, trace=trace),
        init_from,
        validate=not no_validate,
        response_tokens=response_tokens,
    )
    submission = _chained(run, [run.checked], then)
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
@_then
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
    then: tuple[str, ...],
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
    swept_runs = prepare_sweep(
        experiment,
        hardware,
        overrides,
        queueing,
        init_from,
        variants=variants,
        max_parallel=max_parallel,
        early_stop=EarlyStop(first_rung=first_rung, factor=keep_one_in or 2) if early_stop else None,
    )
    return _chained(swept_runs, swept_runs.checked, then)
