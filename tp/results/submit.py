"""Checks an export, an evaluation or a server on the login node, and queues it."""

import time
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from tp.cluster.profiles import Profile
from tp.config.schema import Context, NotKnownYet, Section
from tp.config.validation import sections
from tp.errors import InputError
from tp.lab.lab import Lab
from tp.launch.dispatch import Queueing
from tp.launch.submission import Started, Submission, unless_submitted
from tp.loop.undeclared import as_method
from tp.models import hub
from tp.models.shapes import check_sampling, read_shape
from tp.plan.inference import require_one_engine
from tp.results.match_settings import match_settings
from tp.results.settings import settings
from tp.results.tasks import Benchmarks, Evaluation, Export, Matches, OfCheckpoints, ResultTask, Serving
from tp.runs.checkpoints import Checkpoints
from tp.runs.holds import hold_for_job
from tp.runs.pins import TRAINING_DATA, VALIDATION_DATA
from tp.runs.records import RunRecord
from tp.runs.run import Run


def prepare_task(lab: Lab, task: ResultTask, profile: Profile, queueing: Queueing) -> "TaskSubmission":
    dispatch = queueing.dispatch(lab, profile)
    _check(task, dispatch.profile)
    script = dispatch.script(task.name, dispatch.store.propose(task.name))
    return TaskSubmission(dispatch=dispatch, script=script, lab=lab, task=task)


@dataclass(frozen=True, kw_only=True)
class TaskSubmission(Submission):
    lab: Lab
    task: ResultTask

    def start(self, *, attached: bool) -> Started:
        dispatch, task = self.dispatch, self.task
        dispatch.require_scheduler()
        _fetch_inputs(task, dispatch.profile.devices)
        run = Run(dispatch.store.create(task.name))
        with unless_submitted([run], run.dir):
            task.write(run.dir / "task.json")
            record = RunRecord(
                experiment=task.name,
                method=f"tp/{task.name}",
                project=Run(Path(task.subject.run)).record.project if task.subject.run else self.lab.name,
                created=time.time(),
                objective="eval/accuracy" if isinstance(task, Evaluation) else "",
                maximize=True,
                entry=task.entry,
                launches=(dispatch.launch(),),
            )
            run.save(record)
            _hold(task, run, waits=dispatch.dependency is not None)
            dispatch.queue(run, attached=attached)
        return Started([run])


def _hold(task: ResultTask, holder: Run, waits: bool) -> None:
    """A job that ``waits`` for another may name a step that is still to come."""
    if task.subject.run is None:
        return
    for step in (task.subject.step, *(task.steps if isinstance(task, OfCheckpoints) else ())):
        hold_for_job(Path(task.subject.run), step, holder)
        if step.isdecimal() and not waits:  # it may have been pruned since it was chosen
            Checkpoints(Path(task.subject.run)).find(step)


def _check(task: ResultTask, profile: Profile) -> None:
    on_the_runs_rows = isinstance(task, Evaluation) and not task.files
    task.subject.require_pinned(*((TRAINING_DATA, VALIDATION_DATA) if on_the_runs_rows else ()))
    if isinstance(task, Export):
        task.check()
    elif task.subject.run:
        require_text_model(task.subject.training()[0])
    if isinstance(task, Evaluation | Benchmarks) and task.base and not task.subject.run:
        raise InputError("--base compares a run with the model that it began with, and this is a model; drop it")
    if isinstance(task, Evaluation):
        settings(task, profile.devices, on_node=False)
    if isinstance(task, Matches):
        match_settings(task)
    if isinstance(task, Benchmarks) and not find_spec("lm_eval"):
        raise InputError("--tasks needs lm-eval; run `pip install 'tp-slurm[eval]'`")
    if isinstance(task, Serving):
        most = profile.devices_per_node if profile.device == "cuda" else 1
        if profile.devices > most:
            raise InputError(
                f"a server runs on one node's GPUs, or on one CPU rank; use --profile {profile.name}:{most}"
            )


def require_text_model(config: Section) -> None:
    method = as_method(config)
    with suppress(NotKnownYet):
        if method and method.requirements().head == "scalar":
            fix = "its val/accuracy is in `tp job metrics`, and `tp export` makes it a reward"
            raise InputError(f"this run trains a reward model, which writes no text; {fix}")


def _fetch_inputs(task: ResultTask, devices: int) -> None:
    """Here, since a node may be offline."""
    if isinstance(task, Evaluation):
        own, context = settings(task, devices, on_node=False)
        for _, section in sections(own):
            with suppress(NotKnownYet):
                section.fetch(context)
    elif isinstance(task, Matches):
        config, context = task.subject.training()
        config.policy.fetch(context)
    elif not isinstance(task, Export):
        _fetch_engine_inputs(task, devices)


def _fetch_engine_inputs(task: ResultTask, devices: int) -> None:
    """All of the job's devices make up one engine."""
    if task.subject.model:
        name = task.subject.model
        context = Context(Path.cwd(), Path.cwd())
        hub.fetch_tokenizer(name, context)
    else:
        config, context = task.subject.training()
        name = config.policy.model_name
    shape = read_shape(hub.fetch_model(name, context))
    check_sampling(shape)
    require_one_engine(shape, devices)
    if isinstance(task, Benchmarks):
        from tp.results.benchmarks import fetch_tasks

        fetch_tasks(task.tasks, task.run_code)
