"""`tp export` and `tp serve`."""

import getpass
import os
import secrets
import socket
from hashlib import sha256
from pathlib import Path
from typing import Any

import click

from tp.cli.queueing import print_dry_run, queueing_options
from tp.cli.task_options import accept_option, profile_option, start_task, wait_option
from tp.cli.terminal import plain, print_fields, print_json
from tp.cluster.profiles import find_profile
from tp.errors import InputError, JobError
from tp.lab.lab import Lab
from tp.launch.dispatch import Queueing
from tp.results.submit import prepare_task
from tp.results.tasks import Address, Export, Serving, Subject
from tp.runs.follow import watch
from tp.runs.holds import holding
from tp.runs.run import Run
from tp.runs.store import RunStore

_step = click.option("--step", metavar="N|best|latest", help="Which checkpoint; by default the latest.")


@click.command()
@click.argument("run")
@click.option("--to", required=True, metavar="DIR", help="The folder to write, which must be new or empty.")
@_step
@accept_option
@click.option("--merge", is_flag=True, help="Merge a LoRA adapter into the model.")
@click.option("--dtype", type=click.Choice(["bfloat16", "float16", "float32"]), help="By default as trained.")
@profile_option("Export in a job with this profile, and not on this machine.", required=False)
@wait_option
@queueing_options
def export(
    run: str,
    to: str,
    step: str | None,
    accept_changes: bool,
    merge: bool,
    dtype: str | None,
    profile: str | None,
    **launch: Any,
) -> None:
    """Write a run's weights as a Hugging Face folder."""
    queueing: Queueing = launch["queueing"]
    store = RunStore(Lab.of_runs(run).runs)
    found = store.find(run)
    subject = Subject.of_run(found, step, later=bool(queueing.after and store.find(queueing.after) == found))
    subject = subject.but(accepts_changes=accept_changes)
    task = Export(subject=subject, to=os.path.abspath(os.path.expanduser(to)), merge=merge, dtype=dtype)
    if profile:
        start_task(task, profile, **launch)
        return
    if queueing != Queueing() or launch["dry_run"]:
        raise InputError("--time, --partition, --account, --after and --dry-run are for a job; add --profile")
    task.check()
    with holding(found.dir, subject.step):  # at once, since importing torch takes a while
        try:
            from tp.results.export import export as write
        except ModuleNotFoundError as error:
            raise InputError(f"exporting needs {error.name}; run `pip install 'tp-slurm[train]'`") from None
        write(task)
    if launch["as_json"]:
        print_json({"run": found.id, "step": int(subject.step), "dir": task.to})
    else:
        click.echo(plain(f"Exported step {subject.step} of {found.id} to {task.to}"))


@click.command()
@click.argument("target", metavar="RUN|MODEL")
@profile_option("Hardware, such as h200:1.", required=True)
@_step
@accept_option
@click.option("--port", type=click.IntRange(1, 65535), help="By default a free one.")
@click.option("--max-length", type=click.IntRange(2), metavar="N", help="The most tokens in a sequence.")
@queueing_options
def serve(
    target: str,
    profile: str,
    step: str | None,
    accept_changes: bool,
    port: int | None,
    max_length: int | None,
    queueing: Queueing,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Start an OpenAI-compatible server as a job. It says how to reach the server."""
    lab = Lab.of_runs(target)
    key = f"tp-{secrets.token_urlsafe(24)}"
    subject = Subject.find(RunStore(lab.runs), target, step, queueing.after, accepts_changes=accept_changes)
    name = Run(Path(subject.run)).record.experiment if subject.run else target
    digest = sha256(key.encode()).hexdigest()
    task = Serving(subject=subject, served_name=name, key_digest=digest, length=max_length, port=port)
    submission = prepare_task(lab, task, find_profile(profile, lab.root), queueing)
    if dry_run:
        print_dry_run(submission, as_json)
        return
    run = submission.start(attached=False).runs[0]
    click.echo(f"Waiting for {run.id} to answer. Ctrl-C leaves it running; its log will have the address.", err=True)
    if not as_json:
        print_fields([("key", f"{key}  (shown only now)")])
    address = _await_address(run)
    tunnel = f"ssh -N -L {address.port}:{address.host}:{address.port} {getpass.getuser()}@{socket.getfqdn()}"
    found = {"model": name, "url": f"http://{address.host}:{address.port}/v1", "tunnel": tunnel}
    if as_json:
        print_json({"run": run.id, "job": run.launch.job, "dir": str(run.dir), "key": key, **found})
    else:
        print_fields([*found.items(), ("stop", f"tp job stop {run.id}")])


def _await_address(run: Run) -> Address:
    for status in watch(run):
        if not status.active:
            break
        if address := Address.read(run.dir / "address.json"):
            return address
    raise JobError(plain(f"{run.id} {status.state}: {status.reason}\nnext: tp job logs {run.id}"))
