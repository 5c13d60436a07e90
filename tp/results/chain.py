"""``--then``: exports and evaluations, queued behind a run or behind each run of a sweep."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tp.cluster.profiles import find_profile
from tp.errors import InputError
from tp.lab.resolve import Resolved
from tp.launch.dispatch import Queueing
from tp.launch.submission import Started, Submission
from tp.loop.undeclared import as_method
from tp.results.match_settings import with_games
from tp.results.settings import policy_values, settings_from
from tp.results.submit import prepare_task, require_text_model
from tp.results.tasks import Evaluation, Export, Matches, OfCheckpoints, ResultTask
from tp.runs.run import Run


@dataclass(frozen=True)
class Follower:
    task: ResultTask
    """Its subject has no run yet."""
    profile: str | None = None
    queueing: Queueing = Queueing()  # noqa: RUF009


def prepare_chain(first: Submission, variants: Sequence[Resolved], then: Sequence[Follower]) -> "ChainSubmission":
    """It refuses now what a later job would."""
    profile = first.dispatch.profile
    if profile.local:
        raise InputError("--then chains Slurm jobs; with a local profile, run the next command when this one has ended")
    for resolved in variants:
        if not resolved.stored.get("checkpointing", {}).get("enabled"):
            raise InputError(
                "--then needs a checkpoint of tp's trainer, and this run saves none; drop it, or turn them on"
            )
        for follower in then:
            own = find_profile(follower.profile, first.dispatch.lab) if follower.profile else profile
            _check(follower.task, resolved, own.devices)
    return ChainSubmission(
        dispatch=first.dispatch,
        script=first.script,
        warnings=first.warnings,
        variants=first.variants,
        later=[follower.task.name for follower in then],
        first=first,
        resolved=variants[0],
        then=then,
    )


def _check(task: ResultTask, resolved: Resolved, devices: int) -> None:
    if not isinstance(task, Export):
        require_text_model(resolved.config)
        _require_steps(task, resolved)
    if isinstance(task, Matches):
        with_games(resolved.config, resolved.context, task)
    if isinstance(task, Evaluation):
        values = resolved.stored if "model_name" in resolved.stored["policy"] else policy_values(resolved.config)
        config, context = settings_from(task, values, resolved.context, devices, on_node=False)
        if task.files:
            config.fetch(context)


def _require_steps(task: ResultTask, resolved: Resolved) -> None:
    method = as_method(resolved.config)
    steps = (task.subject.step, *(task.steps if isinstance(task, OfCheckpoints) else ()))
    for step in steps:
        if method and step.isdecimal() and int(step) > (last := method.requirements().loop.max_num_steps):
            raise InputError(f"--then eval --step {step}: the run ends by step {last}; name an earlier one, or latest")


@dataclass(frozen=True, kw_only=True)
class ChainSubmission(Submission):
    first: Submission
    resolved: Resolved
    then: Sequence[Follower]
    """Each job waits for the one before it."""

    def start(self, *, attached: bool) -> Started:
        started = self.first.start(attached=attached)
        later = []
        for trained in started.runs:
            before = trained
            for follower in self.then:
                before = self._queue(follower, trained, after=before)
                later.append(before)
        return replace(started, then=later)

    def _queue(self, follower: Follower, trained: Run, after: Run) -> Run:
        lab, profile = self.resolved.experiment.lab, self.dispatch.profile
        task = follower.task.but(subject=follower.task.subject.but(run=str(trained.dir)))
        devices = profile.devices
        if isinstance(task, Export):
            task = task.but(to=str(Path(trained.dir, "export")), merge=bool(trained.record.init_from))
            devices = 1
        resized = find_profile(follower.profile or f"{profile.name}:{devices}", lab.root)
        kept = {flag: value for flag, value in self.dispatch.flags.items() if flag != "time"}
        if follower.profile:  # which has a partition of its own
            kept.pop("partition", None)
        submission = prepare_task(
            lab, task, resized, Queueing(flags={**kept, **follower.queueing.flags}, after=after.id)
        )
        return submission.start(attached=False).runs[0]
