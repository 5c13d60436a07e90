"""What `tp export`, `tp eval` and `tp serve` share."""

from typing import Any

import click

from tp.cli import completion
from tp.cli.live import wait_for_run
from tp.cli.queueing import print_dry_run, print_started
from tp.cluster.profiles import find_profile
from tp.lab.lab import Lab
from tp.launch.dispatch import Queueing
from tp.results.submit import prepare_task
from tp.results.tasks import ResultTask
from tp.runs.run import Run

accept_option = click.option("--accept-changes", is_flag=True, help="Go on though the run's model or data has changed.")
wait_option = click.option("--wait", is_flag=True, help="Stay until the job ends, and exit with 1 unless it completes.")


def profile_option(text: str, *, required: bool) -> Any:
    return click.option("--profile", required=required, shell_complete=completion.profiles, help=text)


def start_task(
    task: ResultTask, profile: str, queueing: Queueing, dry_run: bool, as_json: bool, wait: bool, quiet: bool = False
) -> Run | None:
    """A command that will print the job's results for a program to read is ``quiet`` until then."""
    lab = Lab.around()
    submission = prepare_task(lab, task, find_profile(profile, lab.root), queueing)
    if dry_run:
        print_dry_run(submission, as_json)
        return None
    started = submission.start(attached=wait)
    if not (quiet and wait):
        print_started(started, as_json, wait)
    if wait:
        wait_for_run(started.runs[0])
    return started.runs[0]
