"""`tp submit --then`: an export or an evaluation, queued behind the run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tp.cluster.profiles import find_profile
from tp.errors import InputError
from tp.launch.dispatch import Queueing
from tp.launch.submission import Started, Submission
from tp.launch.submit import RunSubmission
from tp.results.settings import inherited_settings
from tp.results.submit import prepare_task, require_text_model
from tp.results.tasks import Evaluation, Export, ResultTask, Subject
from tp.runs.run import Run


def prepare_chain(first: RunSubmission, then: Sequence[str]) -> "ChainSubmission":
    values = first.checked.resolved.stored
    if first.dispatch.profile.local:
        raise InputError("--then chains Slurm jobs; with a local profile, run the next command when this one has ended")
    if not values.get("checkpointing", {}).get("enabled"):
        raise InputError("--then needs a checkpoint of tp's trainer, and this run saves none; drop it, or turn them on")
    if "eval" in then:
        if "model_name" not in values["policy"]:
            raise InputError("--then eval needs the run's data or environment, and self-play evaluates itself; drop it")
        require_text_model(first.checked.resolved.config)
        inherited_settings(values, own_data=False)
    return ChainSubmission(
        dispatch=first.dispatch, script=first.script, warnings=first.warnings, first=first, then=then
    )


@dataclass(frozen=True, kw_only=True)
class ChainSubmission(Submission):
    first: RunSubmission
    then: Sequence[str]
    """Each job waits for the one before it."""

    def start(self, *, attached: bool) -> Started:
        started = self.first.start(attached=attached)
        runs = list(started.runs)
        for name in dict.fromkeys(self.then):
            runs.append(self._queue(name, trained=runs[0], after=runs[-1]))
        return replace(started, runs=runs)

    def _queue(self, name: str, trained: Run, after: Run) -> Run:
        lab, profile = self.first.checked.resolved.experiment.lab, self.dispatch.profile
        subject = Subject(run=str(trained.dir))
        task: ResultTask
        if name == "export":
            task = Export(subject=subject, to=str(trained.dir / "export"), merge=bool(trained.record.init_from))
            devices = 1
        else:
            task = Evaluation(subject=subject, lab=str(lab.root))
            devices = profile.devices
        resized = find_profile(f"{profile.name}:{devices}", lab.root)
        flags = {flag: value for flag, value in self.dispatch.flags.items() if flag != "time"}
        submission = prepare_task(lab, task, resized, Queueing(flags=flags, after=after.id))
        return submission.start(attached=False).runs[0]
