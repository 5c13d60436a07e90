"""`tp job resume`: the same run directory and the same snapshot, in a new job."""

from collections.abc import Sequence
from dataclasses import replace

from tp.cluster.profiles import find_profile
from tp.errors import InputError
from tp.lab.lab import Lab
from tp.lab.resolve import Resolved
from tp.lab.snapshot import Snapshot
from tp.launch.dispatch import Dispatch, Queueing, submitted
from tp.launch.fit import fit, resolve_for
from tp.launch.submit import Started, Submission, fetch_all, resolve_all, warnings_of, write_config
from tp.runs.checkpoints import Checkpoints
from tp.runs.run import Run
from tp.runs.status import status, statuses
from tp.runs.store import Sweep


def plan_resume(
    lab: Lab, found: Run | Sweep, profile: str | None, overrides: Sequence[str], queueing: Queueing
) -> Submission:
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
    every = resolve_all(variants, lambda settings: resolve_for(experiment, dispatch.profile, settings))

    def start(attached: bool) -> Started:
        dispatch.require_scheduler()
        fetch_all(every)
        _relaunch(found, runs, every, dispatch, attached)
        return Started(runs, found.id if isinstance(found, Sweep) else None)

    is_sweep = isinstance(found, Sweep)
    script = dispatch.array_script(found.dir, len(runs)) if is_sweep else dispatch.script(found.id, found.dir)
    return Submission(script=script, start=start, warnings=warnings_of(every))


def _resumable(run: Run, changed: bool) -> Run:
    found = status(run)
    if found.damaged:
        raise InputError(found.reason)
    if run.record.entry:
        raise InputError(f"{run.id} has no steps to go on from; run its command again")
    if found.active:
        raise InputError(f"{run.id} is still {found.state}; to change it, first run `tp job stop {run.id}`")
    if found.state == "completed" and not changed:
        raise InputError(f"{run.id} has completed; to train it further, raise its number of steps or epochs with -s")
    Checkpoints(run.dir).all()  # a damaged one is reported here, not after the queue
    return run


def _unfinished(sweep: Sweep) -> list[Run]:
    runs = sweep.runs()
    ended = [run for run, found in zip(runs, statuses(runs), strict=True) if found.resumable and not found.pruned]
    if not ended:
        raise InputError(f"{sweep.id} has no failed or stopped run to resume; see `tp job status {sweep.id}`")
    return ended


def _relaunch(found: Run | Sweep, runs: list[Run], every: list[Resolved], dispatch: Dispatch, attached: bool) -> None:
    """A run that does not reach the queue is put back as it was."""
    if raced := next((run for run in runs if Run(run.dir).record != run.record), None):
        raise InputError(f"{raced.id} was resumed meanwhile; see `tp job status {raced.id}`")
    before = [(run.record, run.config()) for run in runs]
    try:
        for run, resolved in zip(runs, every, strict=True):
            # With nothing changed the layout stays, also where a newer tp would choose another.
            same = run.launch.plan if run.launch.inputs == resolved.inputs else None
            launch = dispatch.launch(resolved.inputs).but(plan=same or fit(resolved, dispatch.profile).record)
            run.save(run.record.but(launches=(*run.record.launches, launch)))
            write_config(run, resolved)
        if isinstance(found, Sweep):
            dispatch.arrays(found.dir, runs)
        else:
            dispatch.one(found, attached=attached)
    except BaseException:
        for run, (record, config) in zip(runs, before, strict=True):
            if not submitted(run):
                run.save(record)
                config.write(run.dir / "config.json")
        raise
