"""`tp job resume`: the same run directory and the same snapshot, in a new job."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

from tp.cluster.profiles import find_profile
from tp.config.schema import NotKnownYet
from tp.errors import InputError
from tp.inspection.inspector import Inspector
from tp.inspection.resuming import resume_findings
from tp.lab.lab import Lab
from tp.lab.snapshot import Snapshot
from tp.launch.dispatch import Queueing, submitted
from tp.launch.forecast import Forecaster
from tp.launch.inputs import inspected, with_inputs
from tp.launch.pinning import Pinning, pins_to_resume
from tp.launch.preflight import CheckedRun, check_variants, config_warnings
from tp.launch.submission import Started, Submission
from tp.launch.submit import write_config
from tp.runs.checkpoints import Checkpoint, Checkpoints
from tp.runs.pins import Pins
from tp.runs.run import Run
from tp.runs.status import status, statuses
from tp.runs.store import RunStore, Sweep


def prepare_resume(
    lab: Lab,
    found: Run | Sweep,
    profile: str | None,
    overrides: Sequence[str],
    queueing: Queueing,
    *,
    accept_changes: bool = False,
) -> "ResumeSubmission":
    """``overrides`` go on top of the run's own. The earlier --time, --partition and --account go with its profile."""
    runs = _unfinished(found) if isinstance(found, Sweep) else [_resumable(found, bool(overrides))]
    last = max((run.launch for run in runs), key=lambda launch: launch.time)
    hardware = find_profile(profile or last.profile, lab.root)
    if hardware.name == last.profile.removeprefix("train=").partition(":")[0] and not hardware.local:
        queueing = replace(queueing, flags=last.site | queueing.flags)
    experiment = Snapshot.read(runs[0].home / "snapshot").experiment()
    max_parallel = found.record().max_parallel if isinstance(found, Sweep) else None
    dispatch = queueing.dispatch(lab, hardware, max_parallel, experiment.recipe)
    if isinstance(found, Sweep):
        dispatch.require_arrays()
    variants = [(run.record.varied, [*run.launch.inputs["overrides"], *overrides]) for run in runs]
    inspector = Inspector()
    checked = inspected(check_variants(experiment, dispatch.profile, variants), inspector)
    pinning = Pinning()
    warnings = config_warnings(checked)
    for run, again in zip(runs, checked, strict=True):
        warnings += pins_to_resume(run, pinning.pins(again.resolved), accept_changes)[1]
        warnings += _checkpoint_warnings(run, again, inspector, accept_changes)
    if isinstance(found, Sweep):
        script = dispatch.array_script(found.dir, len(runs))
    else:
        script = dispatch.script(found.id, found.dir)
    return ResumeSubmission(
        dispatch=dispatch,
        resumed=found,
        runs=runs,
        checked=checked,
        inspector=inspector,
        script=script,
        accept_changes=accept_changes,
        warnings=list(dict.fromkeys(warnings)),
    )


@dataclass(frozen=True, kw_only=True)
class ResumeSubmission(Submission):
    resumed: Run | Sweep
    runs: Sequence[Run]
    checked: Sequence[CheckedRun]
    inspector: Inspector
    accept_changes: bool

    def start(self, *, attached: bool) -> Started:
        """A run that does not reach the queue is put back as it was."""
        self.dispatch.require_scheduler()
        checked = with_inputs(self.checked, self.inspector)
        forecaster = Forecaster(RunStore(self.runs[0].dir.parent), self.inspector)
        pinning = Pinning()
        now = [pinning.pins(again.resolved) for again in checked]
        with _sole_resumer(self.runs):
            pins = [pins_to_resume(run, own, self.accept_changes)[0] for run, own in zip(self.runs, now, strict=True)]
            before = [(run.record, run.config(), Pins.of(run.dir)) for run in self.runs]
            try:
                pinning.completed(Snapshot.read(self.runs[0].home / "snapshot"), copies=False)
                for run, again, own in zip(self.runs, checked, pins, strict=True):
                    own.save(run.dir)
                    self._add_launch(run, again, forecaster)
                return self._queue(attached)
            except BaseException:
                for run, (record, config, own) in zip(self.runs, before, strict=True):
                    if run.record == record or not submitted(run):
                        run.save(record)
                        config.write(run.dir / "config.json")
                        own.save(run.dir)
                raise

    def _add_launch(self, run: Run, checked: CheckedRun, forecaster: Forecaster) -> None:
        inputs = checked.resolved.inputs
        # With nothing changed the layout stays, also where a newer tp would choose another.
        same = run.launch.plan if run.launch.inputs == inputs else None
        forecast = run.launch.forecast if same else forecaster.forecast(checked.fit)
        launch = self.dispatch.launch(inputs).but(plan=same or checked.fit.record, forecast=forecast)
        run.save(run.record.but(launches=(*run.record.launches, launch)))
        write_config(run, checked.resolved)

    def _queue(self, attached: bool) -> Started:
        if isinstance(self.resumed, Sweep):
            self.dispatch.queue_arrays(self.resumed.dir, self.runs)
            return Started(self.runs, self.resumed.id)
        self.dispatch.queue(self.resumed, attached=attached)
        return Started(self.runs)


@contextmanager
def _sole_resumer(runs: Sequence[Run]) -> Iterator[None]:
    """Of two commands at once, one gets here. mkdir is atomic on NFS and Lustre, where locks are not to be had."""
    with ExitStack() as claims:
        for run in runs:
            claim = run.dir / ".resuming"
            try:
                claim.mkdir()
            except FileExistsError:
                fix = f"see `tp job status {run.id}`. If that command was killed, remove {claim}"
                raise InputError(f"{run.id} is being resumed by another command; {fix}") from None
            claims.callback(claim.rmdir)
            if Run(run.dir).record != run.record:
                raise InputError(f"{run.id} was resumed meanwhile; see `tp job status {run.id}`")
        yield


def _checkpoint_warnings(run: Run, checked: CheckedRun, inspector: Inspector, accepts: bool) -> list[str]:
    """It raises `InputError` where the run could not go on from its checkpoint."""
    # A completed run with its old settings is resumed only to replace a damaged checkpoint. Reading all takes long.
    is_unchanged = list(checked.resolved.overrides) == run.launch.inputs["overrides"]
    is_repair = is_unchanged and status(run).state == "completed"
    saved, damaged = Checkpoints(run.dir).look_back(Checkpoint.faults if is_repair else Checkpoint.size_faults)
    if saved is None:
        return []
    warnings = [f"warning: {fault}, so the run will go back to step {saved.step}" for fault in damaged.values()]
    with suppress(NotKnownYet):
        splits = inspector.splits(checked.resolved, checked.fit.profile)
        warnings += checked.resolved.judge(resume_findings(checked.resolved, run, saved, splits, accepts_data=accepts))
    return warnings


def _resumable(run: Run, changed: bool) -> Run:
    found = status(run)
    if found.damaged:
        raise InputError(found.reason)
    if run.record.entry:
        raise InputError(f"{run.id} has no steps to go on from; run its command again")
    if found.active:
        raise InputError(f"{run.id} is still {found.state}; to change it, first run `tp job stop {run.id}`")
    if found.state == "completed" and not changed and not Checkpoints(run.dir).look_back(Checkpoint.faults)[1]:
        raise InputError(f"{run.id} has completed; to train it further, raise its number of steps or epochs with -s")
    return run


def _unfinished(sweep: Sweep) -> list[Run]:
    runs = sweep.runs()
    ended = [run for run, found in zip(runs, statuses(runs), strict=True) if found.resumable and not found.pruned]
    if not ended:
        raise InputError(f"{sweep.id} has no failed or stopped run to resume; see `tp job status {sweep.id}`")
    return ended
