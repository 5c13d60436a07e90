"""`tp export`, `tp eval` and `tp serve`."""

import getpass
import os
import secrets
import socket
from hashlib import sha256
from pathlib import Path
from typing import Any

import click

from tp.cli import completion
from tp.cli.live import wait_for_run
from tp.cli.submit import print_dry_run, print_started, queueing_options
from tp.cli.terminal import plain, print_fields, print_json, print_table
from tp.cluster.profiles import find_profile
from tp.errors import InputError, JobError
from tp.lab.lab import Lab
from tp.launch.dispatch import Queueing
from tp.results.settings import FLAGS
from tp.results.submit import prepare_task
from tp.results.tasks import Address, Benchmarks, Evaluation, Export, ResultTask, Serving, Subject
from tp.runs.follow import watch
from tp.runs.holds import holding
from tp.runs.run import Run
from tp.runs.store import RunStore

_step = click.option("--step", metavar="N|best|latest", help="Which checkpoint; by default the latest.")
_accept = click.option("--accept-changes", is_flag=True, help="Go on though the run's model or data has changed.")
_wait = click.option("--wait", is_flag=True, help="Stay until the job ends, and exit with 1 unless it completes.")


def _profile(text: str, *, required: bool) -> Any:
    return click.option("--profile", required=required, shell_complete=completion.profiles, help=text)


def _start(task: ResultTask, profile: str, queueing: Queueing, dry_run: bool, as_json: bool, wait: bool) -> Run | None:
    lab = Lab.of_runs()
    submission = prepare_task(lab, task, find_profile(profile, lab.root), queueing)
    if dry_run:
        print_dry_run(submission, as_json)
        return None
    started = submission.start(attached=wait)
    if not (as_json and wait and task.name == "eval"):
        print_started(started, as_json, wait)
    if wait:
        wait_for_run(started.runs[0])
    return started.runs[0]


@click.command()
@click.argument("run")
@click.option("--to", required=True, metavar="DIR", help="The folder to write, which must be new or empty.")
@_step
@_accept
@click.option("--merge", is_flag=True, help="Merge a LoRA adapter into the model.")
@click.option("--dtype", type=click.Choice(["bfloat16", "float16", "float32"]), help="By default as trained.")
@_profile("Export in a job with this profile, and not on this machine.", required=False)
@_wait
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
    store = RunStore(Lab.of_runs().runs)
    found = store.find(run)
    subject = Subject.of_run(found, step, later=bool(queueing.after and store.find(queueing.after) == found))
    subject = subject.but(accepts_changes=accept_changes)
    task = Export(subject=subject, to=os.path.abspath(os.path.expanduser(to)), merge=merge, dtype=dtype)
    if profile:
        _start(task, profile, **launch)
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


@click.command("eval")
@click.argument("target", metavar="RUN|MODEL")
@_profile("Hardware, such as h200:1.", required=True)
@_step
@_accept
@click.option("--data", metavar="FILE", help="The rows to score; by default the run's validation data.")
@click.option("--environment", metavar="NAME", help="The environment to play in; by default the run's.")
@click.option("--reward", "rewards", multiple=True, metavar="NAME", help="By default the run's rewards, or math.")
@click.option("-k", "--samples", metavar="N", help="Responses for each prompt, for pass@k; by default 1.")
@click.option("--temperature", metavar="T", help="By default 0 for one sample, and otherwise 1.")
@click.option("--max-new-tokens", metavar="N", help="By default the run's.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Score only the first N rows.")
@click.option("--base", is_flag=True, help="Also score the model that the run began with.")
@click.option("-s", "--set", "sets", multiple=True, metavar="KEY=VALUE", help="Set a key; see docs/results.md.")
@click.option("--tasks", metavar="A,B", help="Instead, run these of lm-eval's benchmarks, by name or YAML file.")
@click.option("--run-code", is_flag=True, help="With --tasks, let a task run the code that the model writes.")
@click.option("--max-length", type=click.IntRange(2), metavar="N", help="With --tasks, the most tokens in a sequence.")
@_wait
@queueing_options
def evaluate(
    target: str,
    profile: str,
    step: str | None,
    accept_changes: bool,
    rewards: tuple[str, ...],
    base: bool,
    sets: tuple[str, ...],
    tasks: str | None,
    run_code: bool,
    max_length: int | None,
    **rest: Any,
) -> None:
    """Score a run or a model with vLLM."""
    lab = Lab.of_runs()
    subject = Subject.find(RunStore(lab.runs), target, step, rest["queueing"].after, accepts_changes=accept_changes)
    flags = {flag: value for flag in FLAGS if (value := rest.pop(flag.replace("-", "_"))) is not None}
    if "data" in flags:
        flags["data"] = os.path.abspath(os.path.expanduser(flags["data"]))
    task: ResultTask
    if tasks is not None:
        if rewards or sets or flags.keys() - {"limit"}:
            raise InputError("a task brings its own data, scoring and sampling; keep only --limit and --max-length")
        names = tuple(os.path.abspath(name) if os.path.isfile(name) else name for name in tasks.split(","))
        task = Benchmarks(
            subject=subject, tasks=names, limit=flags.get("limit"), length=max_length, base=base, run_code=run_code
        )
    elif run_code:
        raise InputError("--run-code is for --tasks; drop it")
    elif max_length:
        raise InputError("--max-length is for --tasks; here, use -s policy.max_total_sequence_length=N")
    else:
        overrides = [f"--{flag}={value}" for flag, value in flags.items()]
        overrides += [f"rewards={list(rewards)}"] if rewards else []
        task = Evaluation(subject=subject, lab=str(lab.root), overrides=(*overrides, *sets), base=base)
    run = _start(task, profile, **rest)
    if run and rest["wait"]:
        metrics = run.progress().latest
        if rest["as_json"]:
            print_json({"run": run.id, "job": run.launch.job, "dir": str(run.dir), "metrics": metrics})
            return
        names = tuple(name.removeprefix("eval/") for name in metrics if not name.startswith("eval/base/"))
        prefixes = ("eval/", "eval/base/")[: 1 + base]
        rows = [(name, *(metrics.get(prefix + name) for prefix in prefixes)) for name in names]
        print_table(("METRIC", "VALUE", "BASE")[: 2 + base], rows)


@click.command()
@click.argument("target", metavar="RUN|MODEL")
@_profile("Hardware, such as h200:1.", required=True)
@_step
@_accept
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
    lab = Lab.of_runs()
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
