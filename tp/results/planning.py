"""Checks an export, an evaluation or a server on the login node, and queues it."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from tp.cluster.profiles import Profile, find_profile
from tp.config.schema import Context, NotKnownYet
from tp.config.validation import sections
from tp.errors import InputError
from tp.lab.lab import Experiment, Lab
from tp.lab.resolve import resolve
from tp.launch.dispatch import Queueing
from tp.launch.submit import Started, Submission, unless_submitted
from tp.models import hub
from tp.models.shapes import check_sampling, read_shape
from tp.results.settings import inherited_settings, settings
from tp.results.tasks import Benchmarks, Evaluation, Export, ResultTask, Serving, Subject
from tp.runs.records import RunRecord
from tp.runs.run import Run


def plan_task(lab: Lab, task: ResultTask, profile: str, queueing: Queueing) -> Submission:
    dispatch = queueing.dispatch(lab, find_profile(profile, lab.root))
    fetch = _check(task, dispatch.profile)

    def start(attached: bool) -> Started:
        dispatch.require_scheduler()
        fetch()
        run = Run(dispatch.store.create(task.name))
        with unless_submitted([run], run.dir):
            task.write(run.dir / "task.json")
            project = Run(Path(task.subject.run)).record.project if task.subject.run else lab.name
            names = {"experiment": task.name, "method": f"tp/{task.name}", "project": project, "entry": task.entry}
            objective = "eval/accuracy" if isinstance(task, Evaluation) else ""
            record = RunRecord(created=time.time(), objective=objective, maximize=True, **names)
            run.save(record.but(launches=(dispatch.launch(),)))
            dispatch.one(run, attached=attached)
        return Started([run])

    return Submission(script=dispatch.script(task.name, dispatch.store.propose(task.name)), start=start)


def chained(
    plan: Submission,
    experiment: Experiment,
    overrides: Sequence[str],
    names: Sequence[str],
    spec: str,
    queueing: Queueing,
) -> Submission:
    """`tp submit --then`: the run's plan, and each of these jobs queued behind the one before it."""
    lab, profile = experiment.lab, find_profile(spec, experiment.lab.root)
    values = resolve(experiment, profile, overrides, validate=False).stored
    if profile.local:
        raise InputError("--then chains Slurm jobs; with a local profile, run the next command when this one has ended")
    if not values.get("checkpointing", {}).get("enabled"):
        raise InputError("--then needs a checkpoint of tp's trainer, and this run saves none; drop it, or turn them on")
    if "eval" in names:
        if "model_name" not in values["policy"]:
            raise InputError("--then eval needs the run's data or environment, and self-play evaluates itself; drop it")
        inherited_settings(values, own_data=False)
    flags = {name: value for name, value in queueing.flags.items() if name != "time"}

    def start(attached: bool) -> Started:
        started = plan.start(attached)
        run = started.runs[0]
        subject, runs = Subject(run=str(run.dir)), [run]
        jobs = {
            "export": (Export(subject=subject, to=str(run.dir / "export"), merge=bool(run.record.init_from)), 1),
            "eval": (Evaluation(subject=subject, lab=str(lab.root)), profile.devices),
        }
        for task, devices in map(jobs.__getitem__, dict.fromkeys(names)):
            after = Queueing(flags=flags, after=runs[-1].id)
            runs += plan_task(lab, task, f"{profile.name}:{devices}", after).start(False).runs
        return replace(started, runs=runs)

    return replace(plan, start=start)


def _check(task: ResultTask, profile: Profile) -> Callable[[], None]:
    """Returns what downloads the job's inputs, since a node may be offline."""
    if isinstance(task, Export):
        task.check()
        return lambda: None
    if isinstance(task, Evaluation | Benchmarks) and task.base and not task.subject.run:
        raise InputError("--base compares a run with the model that it began with, and this is a model; drop it")
    if isinstance(task, Evaluation):
        config, context = settings(task, profile.devices, on_node=False)

        def fetch() -> None:
            for _, section in sections(config):
                with suppress(NotKnownYet):
                    section.fetch(context)

        return fetch
    if isinstance(task, Benchmarks) and not find_spec("lm_eval"):
        raise InputError("--tasks needs lm-eval; run `pip install 'tp-slurm[eval]'`")
    if isinstance(task, Serving) and (profile.nodes > 1 or (profile.device == "cpu" and profile.devices > 1)):
        most = profile.devices_per_node if profile.device == "cuda" else 1
        raise InputError(f"a server runs on one node's GPUs, or on one CPU rank; use --profile {profile.name}:{most}")
    return lambda: _fetch_engine_inputs(task, profile.devices)


def _fetch_engine_inputs(task: ResultTask, devices: int) -> None:
    """All of the job's devices make up one engine."""
    if task.subject.model:
        name, context = task.subject.model, Context(Path.cwd(), Path.cwd())
        hub.fetch_tokenizer(name, context)
    else:
        config, context = task.subject.training()
        name = config.policy.model_name
    check_sampling(shape := read_shape(hub.fetch_model(name, context)))
    if devices not in (sizes := shape.tensor_parallel_sizes):
        raise InputError(f"{devices} devices do not divide this model's heads; give the profile one of {sizes}")
    if isinstance(task, Benchmarks):
        from tp.results.benchmarks import fetch_tasks

        fetch_tasks(task.tasks)
