"""`tp eval`, also as a job that follows a run."""

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from tp.cli.queueing import queueing_options
from tp.cli.task_options import accept_option, profile_option, start_task, wait_option
from tp.cli.terminal import print_json, print_table
from tp.envs.task_config import name_fault
from tp.errors import InputError
from tp.lab.lab import Lab
from tp.lab.resolve import Resolved
from tp.launch.dispatch import Queueing
from tp.results import table
from tp.results.chain import Follower
from tp.results.settings import FLAGS
from tp.results.tasks import ALL, Benchmarks, Evaluation, Export, Matches, ResultTask, Subject, label_of
from tp.runs.evaluations import renamed_sets
from tp.runs.run import Run
from tp.runs.store import RunStore

_SELF_PLAY = "tp/reinforce"
_NOT_AFTER_A_RUN = ("after", "dry_run", "as_json", "wait", "table_format")


@click.command("eval")
@click.argument("target", metavar="RUN|MODEL")
@profile_option("Hardware, such as h200:1.", required=True)
@click.option("--step", multiple=True, metavar="N|best|latest|all", help="By default the latest. May be repeated.")
@accept_option
@click.option(
    "--data",
    multiple=True,
    metavar="[NAME=]FILE",
    help="A set to score; by default the run's validation data. May be repeated.",
)
@click.option("--environment", metavar="NAME", help="The environment to play in; by default the run's.")
@click.option("--reward", "rewards", multiple=True, metavar="NAME", help="By default the run's rewards, or math.")
@click.option("--opponent", "opponents", multiple=True, metavar="NAME", help="For self-play; by default the run's.")
@click.option("-k", "--samples", metavar="N", help="Responses for each prompt, for pass@k; by default 1.")
@click.option("--temperature", metavar="T", help="By default 0 for one sample, and otherwise 1.")
@click.option("--max-new-tokens", metavar="N", help="By default the run's.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Score only the first N rows of each set.")
@click.option("--base", is_flag=True, help="Also score the model that the run began with.")
@click.option("-s", "--set", "sets", multiple=True, metavar="KEY=VALUE", help="Set a key; see docs/results.md.")
@click.option("--tasks", metavar="A,B", help="Instead, run these of lm-eval's benchmarks, by name or YAML file.")
@click.option("--run-code", is_flag=True, help="With --tasks, let a task run the code that the model writes.")
@click.option("--max-length", type=click.IntRange(2), metavar="N", help="With --tasks, the most tokens in a sequence.")
@click.option(
    "--format", "table_format", type=click.Choice(["text", "markdown", "csv"]), help="With --wait, the table's form."
)
@wait_option
@queueing_options
def evaluate(
    target: str,
    profile: str,
    table_format: str | None,
    queueing: Queueing,
    dry_run: bool,
    as_json: bool,
    wait: bool,
    **options: Any,
) -> None:
    """Score a run or a model with vLLM."""
    lab = Lab.of_runs(target)
    if table_format and (as_json or options["tasks"] or not wait):
        raise InputError(
            "--format is for --wait, without --json or --tasks; the job also writes table.md and table.csv"
        )

    def find(step: str | None) -> Subject:
        return Subject.find(RunStore(lab.runs), target, step, queueing.after, accepts_changes=options["accept_changes"])

    run = find(None if not options["step"] else "latest").run
    task = _task(lab, find, bool(run) and Run(Path(run or "")).record.method == _SELF_PLAY, **options)
    started = start_task(task, profile, queueing, dry_run, as_json, wait, quiet=as_json or bool(table_format))
    if started and wait:
        _print_results(started, options["base"], as_json, table_format)
        for notice in _notices(started, task.subject):
            click.echo(notice, err=True)


def follower(text: str, resolved: Resolved) -> Follower:
    """From the value of ``--then``."""
    try:
        name, *words = shlex.split(text) or [""]
    except ValueError as error:
        raise InputError(f"--then {text}: {str(error).lower()}") from None
    if name == "export" and not words:
        return Follower(Export(subject=Subject(), to=""))
    if name != "eval":
        raise InputError(f"--then {text}: give export, or eval with its options, as in --then 'eval -k 8 --base'")
    options = evaluate.make_context("--then eval", ["RUN", "--profile", "", *words]).params
    if any([options.pop(key) for key in _NOT_AFTER_A_RUN]):  # noqa: C419
        raise InputError(f"--then {text}: --after, --dry-run, --json, --wait and --format are not for it; drop them")
    flags = {flag: value for flag in ("time", "partition", "account") if (value := options.pop(flag)) is not None}
    _, profile = options.pop("target"), options.pop("profile")

    def find(step: str | None) -> Subject:
        return Subject(step=Subject.checked_step(step), accepts_changes=options["accept_changes"])

    task = _task(resolved.experiment.lab, find, resolved.recipe.name == _SELF_PLAY, **options)
    return Follower(task, profile or None, Queueing(flags=flags))


def _task(
    lab: Lab,
    find: Callable[[str | None], Subject],
    is_self_play: bool,
    *,
    step: Sequence[str],
    accept_changes: bool,
    data: Sequence[str],
    rewards: Sequence[str],
    opponents: Sequence[str],
    base: bool,
    sets: Sequence[str],
    tasks: str | None,
    run_code: bool,
    max_length: int | None,
    **rest: Any,
) -> ResultTask:
    """``find`` gives the subject at a step."""
    steps = [one.strip() for given in step for one in given.split(",")]
    subject, *others = [find("latest" if one == ALL else one) for one in steps] or [find(None)]
    more = (*(other.step for other in others), *([ALL] if ALL in steps else []))
    flags = {flag: value for flag in FLAGS if flag != "data" and (value := rest[flag.replace("-", "_")]) is not None}
    own_scoring = bool(data or rewards or sets or flags.keys() - {"limit"})
    if tasks is not None:
        if own_scoring or opponents:
            raise InputError("a task brings its own data, scoring and sampling; keep only --limit and --max-length")
        if more:
            raise InputError("--tasks scores one checkpoint in a job; give one --step")
        names = tuple(os.path.abspath(name) if os.path.isfile(name) else name for name in tasks.split(","))
        limit = flags.get("limit")
        return Benchmarks(subject=subject, tasks=names, limit=limit, length=max_length, base=base, run_code=run_code)
    if run_code:
        raise InputError("--run-code is for --tasks; drop it")
    if max_length:
        raise InputError("--max-length is for --tasks; here, use -s policy.max_total_sequence_length=N")
    if is_self_play and not (data or "environment" in flags):
        if own_scoring:
            raise InputError(
                "self-play's games have the run's settings; keep only --opponent, --limit, --step and --base"
            )
        players = tuple(os.path.abspath(name) if os.path.isdir(name) else name for name in opponents)
        return Matches(subject=subject, steps=more, base=base, opponents=players, games=flags.get("limit"))
    if opponents:
        raise InputError("--opponent is for the games of a self-play run; drop it")
    files = _named_files(data)
    if "" in files:
        flags["data"] = files.pop("")
    overrides = [f"--{flag}={value}" for flag, value in flags.items()]
    overrides += [f"rewards={list(rewards)}"] if rewards else []
    return Evaluation(
        subject=subject, steps=more, lab=str(lab.root), overrides=(*overrides, *sets), sets=(*files.items(),), base=base
    )


def _named_files(given: Sequence[str]) -> dict[str, str]:
    """A file that is alone needs no name. Among several, its name is by default its own."""
    files: dict[str, str] = {}
    for text in given:
        name, _, path = text.partition("=")
        if not path or os.path.exists(text) or name.startswith(("/", "~", ".")):
            name, path = label_of(Path(text).stem) if len(given) > 1 else "", text
        elif fault := name_fault(name):
            raise InputError(f"--data {text}: {fault}")
        if name in files:
            raise InputError(f"--data {text}: two sets are called {name}; name them, as in --data NAME=FILE")
        files[name] = os.path.abspath(os.path.expanduser(path))
    return files


def _notices(evaluation: Run, subject: Subject) -> Iterator[str]:
    """What the table does not show."""
    for name, share in evaluation.progress().latest.items():
        if name.endswith(("/episode_errors", "/reward_errors")) and share:
            yield f"warning: {name} is {share:.1%}; `tp job logs {evaluation.id}` has the causes"
    for label, name in (renamed_sets(Path(subject.run), evaluation.dir.name) if subject.run else {}).items():
        yield f"In the run's metrics {label} is eval/{name}/…, since other data or rewards had its name first."


def _print_results(run: Run, base: bool, as_json: bool, table_format: str | None) -> None:
    metrics = run.progress().latest
    found = table.Table.read(run.dir / table.FILE)
    if as_json:
        tabled = {"table": found.model_dump(include={"columns", "rows"})} if found else {}
        print_json({"run": run.id, "job": run.launch.job, "dir": str(run.dir), "metrics": metrics, **tabled})
    elif found and table_format in ("markdown", "csv"):
        click.echo(found.markdown() if table_format == "markdown" else found.csv(), nl=False)
    elif found and (table_format or len(found.columns) > 1 + base or "eval/accuracy" not in metrics):
        header, *rows = found.in_words()
        print_table(tuple(map(str.upper, header)), rows)
    else:
        names = tuple(name.removeprefix("eval/") for name in metrics if not name.startswith("eval/base/"))
        prefixes = ("eval/", "eval/base/")[: 1 + base]
        figures = [(name, *(metrics.get(prefix + name) for prefix in prefixes)) for name in names]
        print_table(("METRIC", "VALUE", "BASE")[: 2 + base], figures)
