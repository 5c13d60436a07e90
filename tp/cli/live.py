"""``--wait``: live progress on standard error, until the runs end."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import click

from tp.cli.terminal import cell, metric_cell, plain
from tp.cluster.durations import in_words
from tp.errors import JobError
from tp.launch import control
from tp.runs.follow import watch
from tp.runs.records import Progress
from tp.runs.run import Run
from tp.runs.status import Status, statuses

Show = Callable[[str, int | None, int | None], None]


def headline(progress: Progress, objective: str, *, running: bool = True) -> str:
    """``step 12/40  reward 0.53  val/accuracy 0.61  8100 tokens/s  3m10s left``"""
    if progress.step is None:
        return ""
    latest = progress.latest
    parts = [f"step {progress.step}" + (f"/{progress.total}" if progress.total else "")]
    names = dict.fromkeys(["train/reward" if "train/reward" in latest else "train/loss", objective])
    parts += [f"{name.removeprefix('train/')} {cell(metric_cell(latest, name))}" for name in names if name in latest]
    tokens = latest.get("perf/tokens")
    if tokens and (seconds := latest.get("perf/step_s")):
        parts.append(f"{tokens / seconds:.0f} tokens/s")
    if running and progress.seconds_left:
        parts.append(f"{in_words(progress.seconds_left)} left")
    return "  ".join(parts)


def wait_for_run(run: Run) -> None:
    """Raises JobError unless the run completes."""
    try:
        status = follow(run)
    except KeyboardInterrupt:
        status = interrupt(run) or sys.exit(130)
    require_completed(run, status)


def follow(run: Run) -> Status:
    with _display() as show:
        for status in watch(run):
            progress = run.progress()
            line = headline(progress, run.record.objective, running=status.state == "running")
            if status.state == "pending" or (status.active and (status.reason or not line)):
                line = f"{status.state}: {status.reason or 'starting'}"
            show(line, progress.step, progress.total)
    return status


def interrupt(run: Run) -> Status | None:
    """What Ctrl-C means: a local run saves and stops. A Slurm job goes on, and gives None."""
    if not run.launch.local:
        _leave(run.id)
        return None
    click.echo("\nSaving and stopping; Ctrl-C again does not wait for the save.", err=True)
    control.stop([run])
    return control.await_ends([run], run.launch.warning + 30)[0]


def require_completed(run: Run, status: Status) -> None:
    if status.state != "completed":
        command = "logs" if status.state == "failed" else "resume"
        raise JobError(plain(f"{run.id} {status.state}: {status.reason}\nnext: tp job {command} {run.id}"))
    click.echo(f"{run.id} completed", err=True)


def wait_for_sweep(name: str, runs: Sequence[Run]) -> None:
    """Raises JobError unless every run completes or is stopped early."""
    pause = 1.0
    try:
        with _display() as show:
            while True:
                found = statuses(runs)
                counts = Counter(status.state for status in found)
                over = sum(not status.active for status in found)
                show(", ".join(f"{count} {state}" for state, count in sorted(counts.items())), over, len(runs))
                if over == len(runs):
                    break
                time.sleep(pause := min(pause * 1.1, 15))
    except KeyboardInterrupt:
        _leave(name)
        sys.exit(130)
    if short := sum(status.state != "completed" and not status.pruned for status in found):
        raise JobError(f"{short} of the {len(runs)} runs of {name} did not finish; see `tp job status {name}`")


def _leave(name: str) -> None:
    click.echo(f"\n{name} goes on; `tp job stop {name}` stops it.", err=True)


@contextmanager
def _display() -> Iterator[Show]:
    """A bar on a terminal; elsewhere a line for each change."""
    if not sys.stderr.isatty():
        shown = ""

        def write(line: str, done: int | None, total: int | None) -> None:
            nonlocal shown
            if line and line != shown:
                click.echo(cell(shown := line), err=True)

        yield write
        return
    from rich import progress
    from rich.console import Console

    columns = progress.SpinnerColumn(), progress.BarColumn(20), progress.TextColumn("{task.description}", markup=False)
    with progress.Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("", total=None)
        yield lambda line, done, total: bar.update(task, description=cell(line), completed=done or 0, total=total)
