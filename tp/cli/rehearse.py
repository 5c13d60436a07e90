"""`tp rehearse`."""

from contextlib import closing
from typing import Any

import click

from tp.cli.options import experiment_options, warn
from tp.cli.preview import marked
from tp.cli.terminal import json_option, plain, print_json
from tp.cluster.profiles import find_profile
from tp.errors import InputError, JobError
from tp.lab.lab import Experiment
from tp.lab.resolve import Resolved, resolve
from tp.launch.dispatch import use_caches
from tp.launch.preflight import CheckedRun, check_run, with_model_configs
from tp.plan.choice import Choice
from tp.rehearse import watch
from tp.rehearse.report import ReportLine

_MARKS = {"passed": ("✓", "green"), "warning": ("!", "yellow"), "skipped": ("-", None)}


@click.command()
@experiment_options
@json_option
def rehearse(experiment: Experiment, profile: str | None, overrides: tuple[str, ...], as_json: bool) -> None:
    """Run an experiment in miniature. It takes two steps on this machine's CPU, with a small random model."""
    if profile is None:
        resolved = resolve(experiment, None, overrides)
        warn(resolved.warnings)
        _run(resolved, Choice(), as_json=as_json)
        return
    hardware = find_profile(profile, experiment.lab.root)
    use_caches(hardware)
    (checked,) = with_model_configs([check_run(experiment, hardware, overrides)])
    warn(checked.warnings)
    _run(checked.resolved, checked.fit.choice, as_json=as_json)


def rehearse_before_submitting(checked: CheckedRun) -> None:
    """The report goes to standard error, which leaves standard output to the submission."""
    (checked,) = with_model_configs([checked])
    _run(checked.resolved, checked.fit.choice, err=True)


def _run(resolved: Resolved, planned: Choice, *, as_json: bool = False, err: bool = False) -> None:
    entries: list[ReportLine] = []
    with closing(watch.rehearse(resolved, planned)) as report:
        for entry in report:
            entries.append(entry)
            if not as_json and entry.status != "failed":
                _print(entry, err)
    last = entries[-1]
    if as_json:
        print_json({"passed": last.status != "failed", "checks": [_record(entry) for entry in entries]})
    if last.status == "failed":
        trace = "".join(last.traceback.splitlines(keepends=True)[-15:])
        raise (InputError if last.bad_input else JobError)(plain(f"{trace}the rehearsal failed: {last.detail}"))
    if not as_json:
        click.echo(
            "The rehearsal passed. It says nothing of speed, of GPU memory, or of what the model will learn.", err=err
        )


def _record(entry: ReportLine) -> dict[str, Any]:
    sample = {"sample": [{"text": text, "trained": trained} for text, trained in entry.sample]} if entry.sample else {}
    return entry.model_dump(include={"check", "status", "detail", "figures"}) | sample


def _print(entry: ReportLine, err: bool) -> None:
    mark, colour = _MARKS[entry.status]
    click.echo(f"{click.style(mark, fg=colour)} {entry.check:<12}{plain(entry.detail)}", err=err)
    if entry.sample:
        text = "".join(marked(text, trained) for text, trained in entry.sample)
        click.echo(" " * 14 + text.replace("\n", "\n" + " " * 14), err=err)
