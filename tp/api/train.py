"""`tp.train`: what `tp submit --wait` and `tp export` do, for a dict."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tp.api.config import recipe_of, write_experiment
from tp.cli.live import follow, interrupt, require_completed
from tp.cli.options import warn
from tp.cluster.profiles import find_profile
from tp.config.keys import value_at
from tp.config.node import Place
from tp.errors import InputError, JobError
from tp.extend import pickled
from tp.lab import snapshot
from tp.lab.lab import Experiment, Lab
from tp.launch.dispatch import Queueing
from tp.launch.submission import Started
from tp.launch.submit import prepare_run
from tp.results.submit import prepare_task
from tp.results.tasks import Export, Subject
from tp.runs.checkpoints import Checkpoints
from tp.runs.run import Run


def train(
    config: Mapping[str, Any],
    *,
    profile: str = "local",
    name: str | None = None,
    init_from: str | None = None,
    time: str | None = None,
    partition: str | None = None,
    account: str | None = None,
) -> Path:
    """Trains in a job of its own, waits, and returns a folder that transformers or peft loads.

    ``name`` starts the run's id, and the other arguments are the flags of `tp submit`. It raises `InputError` for a
    wrong config, and `JobError` where the job does not complete.
    """
    if not isinstance(config, Mapping):
        raise InputError(f"config must be a dict, as get_algorithm_config() gives, and not a {type(config).__name__}")
    if value_at(dict(config), ["checkpointing", "enabled"]) is False:
        raise InputError("config: checkpointing.enabled is false, so there would be nothing to return; turn it on")
    lab = Lab.around()
    recipe = recipe_of(config)
    given = {"time": time, "partition": partition, "account": account}
    flags = {flag: str(value) for flag, value in given.items() if value is not None}
    with TemporaryDirectory() as scratch:
        # The draft's folder names the project, as a lab's does.
        draft = snapshot.draft(lab, Path(scratch, lab.name or "tp"), name or recipe.name.rpartition("/")[2])
        experiment = write_experiment(Lab(draft.root), draft.name, recipe, config)
        with _as_from_a_dict(experiment):
            hardware = find_profile(profile, lab.root)
            submission = prepare_run(experiment, hardware, (), Queueing(flags=flags), init_from, lab=lab)
            warn(_without_file(line, experiment) for line in submission.warnings)
            started = submission.start(attached=True)
            warn(_without_file(line, experiment) for line in started.notices)
    run = _wait(started)
    flags.pop("time", None)
    return _weights(run, lab, Queueing(flags=flags))


def _without_file(text: str, experiment: Experiment) -> str:
    """The user has never seen these files, and the key is enough."""
    text = re.sub(rf"{re.escape(str(Place(experiment.config_file)))}(:\d+)?", "config", text)
    return re.sub(rf"\bcode/\w+\{pickled.SUFFIX}:", "", text)


@contextmanager
def _as_from_a_dict(experiment: Experiment) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(_without_file(str(error), experiment)) from None


def _wait(started: Started) -> Run:
    (run,) = started.runs
    try:
        where = f"as Slurm job {run.launch.job}" if run.launch.job else "on this machine"
        warn([f"Started {run.id} {where}, in {run.dir}"])
        status = follow(run)
    except KeyboardInterrupt:
        if interrupt(run):
            warn([f"`tp job resume {run.id}` goes on from there."])
        raise KeyboardInterrupt from None  # so that a loop over configs ends, too
    require_completed(run, status)
    return run


def _weights(run: Run, lab: Lab, queueing: Queueing) -> Path:
    if "checkpointing" not in run.config().values:  # another framework has saved them in its own way
        latest = Checkpoints(run.dir).latest()
        return latest.path if latest else run.dir
    target = run.dir / "export"
    merge = bool(run.record.init_from)
    if not find_spec("torch"):  # only the nodes have it
        task = Export(subject=Subject.of_run(run, None), to=str(target), merge=merge)
        name = find_profile(run.launch.profile, lab.root).name
        one_device = find_profile(f"{name}:1", lab.root)
        _wait(prepare_task(lab, task, one_device, queueing).start(attached=True))
        return target
    command = [sys.executable, "-P", "-m", "tp", "export", str(run.dir), "--to", str(target)]
    if merge:
        command.append("--merge")
    done = subprocess.run(command, env=os.environ | {"TP_RUNS_DIR": str(lab.runs)}, capture_output=True, text=True)
    if done.returncode:
        raise JobError(f"{run.id} completed, but `tp export {run.id} --to {target}` failed: {done.stderr[-2000:]}")
    return target
