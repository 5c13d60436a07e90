"""From an experiment to submitted runs. Planning checks everything and creates nothing; `Submission.start` acts."""

import errno
import json
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tp.cluster.profiles import find_profile
from tp.config.node import dotted, printable
from tp.config.schema import NotKnownYet
from tp.config.validation import sections
from tp.errors import InputError, JobError
from tp.lab import snapshot
from tp.lab.lab import Experiment, Lab
from tp.lab.resolve import Resolved
from tp.launch.dispatch import Dispatch, Queueing, submitted
from tp.launch.fit import confirmed, disk_warnings, fetch_inputs, fit, resolve_for
from tp.loop.undeclared import as_method
from tp.runs.compare import flatten
from tp.runs.init_from import adopt_weights, find_origin
from tp.runs.records import ConfigRecord, EarlyStop, Origin, RunRecord, SweepRecord
from tp.runs.run import Run

SELFTEST = "tp.node.selftest:run"


@dataclass(frozen=True)
class Started:
    runs: Sequence[Run]
    sweep: str | None = None
    notices: Sequence[str] = ()
    expected: str | None = None
    """When Slurm expects to start it."""


@dataclass(frozen=True, kw_only=True)
class Submission:
    script: str
    """As it would be submitted now."""
    start: Callable[[bool], Started]
    """Takes whether a local run is to stop when this process dies."""
    warnings: Sequence[str] = ()
    variants: Sequence[Mapping[str, str]] = ()


def plan_run(
    experiment: Experiment,
    profile: str,
    overrides: Sequence[str],
    queueing: Queueing,
    init_from: str | None = None,
    *,
    validate: bool = True,
    lab: Lab | None = None,
) -> Submission:
    """``lab`` has the profiles and gets the run, where that is not the experiment's own."""
    lab = lab or experiment.lab
    dispatch = queueing.dispatch(lab, find_profile(profile, lab.root), None, experiment.recipe)
    resolved = resolve_for(experiment, dispatch.profile, overrides, validate)
    if queueing.trace and as_method(resolved.config) is None:
        raise InputError(f"--trace: {resolved.recipe.name} does not run on tp's trainer; drop it")
    origin = find_origin(dispatch.store, init_from, queueing.after)

    def start(attached: bool) -> Started:
        dispatch.require_scheduler()
        checked = confirmed(resolved, dispatch.profile) if validate else resolved
        fetch_inputs(resolved)
        expected = _expected_start(dispatch, script)
        run = Run(dispatch.store.create(experiment.name))
        with unless_submitted([run], run.dir):
            taken = snapshot.take(experiment, run.dir / "snapshot")
            _write_run(run, resolved, dispatch, origin, taken.commit)
            if dispatch.dependency is None:
                adopt_weights(run)
            dispatch.one(run, attached=attached)
        news = [line for line in checked.warnings if line not in resolved.warnings]
        return Started([run], notices=news + taken.notices, expected=expected)

    folder = dispatch.store.propose(experiment.name)
    script, disk = dispatch.script(folder.name, folder), disk_warnings([resolved], dispatch.profile, folder.parent)
    return Submission(
        script=script, start=start, warnings=resolved.warnings + disk + _torch_warnings(resolved, dispatch)
    )


def _torch_warnings(resolved: Resolved, dispatch: Dispatch) -> list[str]:
    return dispatch.torch_warnings() if as_method(resolved.config) else []


def _expected_start(dispatch: Dispatch, script: str) -> str | None:
    if dispatch.profile.local or dispatch.dependency:
        return None
    from tp.cluster.sbatch import expected_start

    return expected_start(script)


def plan_sweep(
    experiment: Experiment,
    profile: str,
    overrides: Sequence[str],
    queueing: Queueing,
    init_from: str | None = None,
    *,
    variants: Sequence[Mapping[str, str]],
    max_parallel: int | None = None,
    early_stop: EarlyStop | None = None,
) -> Submission:
    dispatch = queueing.dispatch(
        experiment.lab, find_profile(profile, experiment.lab.root), max_parallel, experiment.recipe
    )
    dispatch.require_arrays()
    settings = [(variant, [*overrides, *map("=".join, variant.items())]) for variant in variants]
    every = resolve_all(settings, lambda own: resolve_for(experiment, dispatch.profile, own))
    if early_stop:
        for resolved in every:
            _require_rungs(resolved)
    origin = find_origin(dispatch.store, init_from, queueing.after)
    repeats = len(every) - len({json.dumps(resolved.stored, default=str) for resolved in every})
    warnings = warnings_of(every) + [f"warning: {repeats} of the runs have the same settings as another"] * (
        repeats > 0
    )
    warnings += disk_warnings(every, dispatch.profile, dispatch.store.dir)
    warnings += _torch_warnings(every[0], dispatch)

    def start(attached: bool) -> Started:
        dispatch.require_scheduler()
        for resolved in every:
            confirmed(resolved, dispatch.profile)
        fetch_all(every)
        home = dispatch.store.create(experiment.name, sweep=True)
        digits = len(str(len(every) - 1))
        runs = [Run(dispatch.store.dir / f"{home.name}-{index:0{digits}}") for index in range(len(every))]
        with unless_submitted(runs, home):
            taken = snapshot.take(experiment, home / "snapshot")
            record = SweepRecord(runs=tuple(run.id for run in runs), max_parallel=max_parallel, early_stop=early_stop)
            record.write(home / "sweep.json")
            for run, resolved, variant in zip(runs, every, variants, strict=True):
                run.dir.mkdir()
                _write_run(run, resolved, dispatch, origin, taken.commit, sweep=home.name, varied=dict(variant))
            if dispatch.dependency is None:
                adopt_weights(runs[0])
            dispatch.arrays(home, runs)
        return Started(runs, home.name, taken.notices)

    script = dispatch.array_script(dispatch.store.propose(experiment.name, sweep=True), len(every))
    return Submission(script=script, start=start, warnings=warnings, variants=variants)


def _require_rungs(resolved: Resolved) -> None:
    """A run is judged when it validates, so one that never does would silently go on to its end."""
    objective = resolved.recipe.objective
    if not objective.startswith("val/") or (method := as_method(resolved.config)) is None:
        return
    with suppress(NotKnownYet):
        loop = method.requirements().loop
        if loop.val_period == 0:
            keys = [dotted((*key, "val_period")) for key, section in sections(resolved.config) if section is loop]
            name = keys[0] if keys else "the period of validation"
            raise InputError(f"--early-stop compares runs by {objective}, and {name} is 0; set it to a number of steps")


def plan_selftest(lab: Lab, profile: str, flags: dict[str, str]) -> Submission:
    """`tp doctor`'s job, which has neither an experiment nor a config."""
    hardware = find_profile(profile, lab.root)
    dispatch = Queueing(flags=flags if hardware.local else {"time": "20m"} | flags).dispatch(lab, hardware)

    def start(attached: bool) -> Started:
        dispatch.require_scheduler()
        run = Run(dispatch.store.create("doctor"))
        with unless_submitted([run], run.dir):
            launch = dispatch.launch().but(max_restarts=0)
            names = {"experiment": "doctor", "method": "tp/doctor", "project": lab.name, "objective": ""}
            record = RunRecord(created=time.time(), maximize=False, launches=(launch,), **names)
            run.save(record.but(entry=SELFTEST))
            dispatch.one(run, attached=attached)
        return Started([run])

    return Submission(script=dispatch.script("doctor", dispatch.store.propose("doctor")), start=start)


def resolve_all(
    variants: Sequence[tuple[Mapping[str, str], Sequence[str]]], resolve_one: Callable[[Sequence[str]], Resolved]
) -> list[Resolved]:
    """Raises one error that has each distinct complaint once, with the first variant that drew it."""
    every, failed = [], 0
    complaints: dict[str, Mapping[str, str]] = {}
    for variant, overrides in variants:
        try:
            every.append(resolve_one(overrides))
        except InputError as error:
            failed += 1
            for line in str(error).splitlines():
                complaints.setdefault(line, variant)
    if not failed:
        return every
    lines = [
        f"{line} (with {printable(' '.join(map('='.join, variant.items())))})" if variant else line
        for line, variant in list(complaints.items())[:10]
    ]
    total = [f"{failed} of {len(variants)} variants are invalid, so none was submitted"] * (len(variants) > 1)
    raise InputError("\n".join(lines + total))


def warnings_of(every: Sequence[Resolved]) -> list[str]:
    return list(dict.fromkeys(line for resolved in every for line in resolved.warnings))[:10]


def fetch_all(every: Sequence[Resolved]) -> None:
    """A number names nothing to download, so variants that differ only in numbers fetch once."""

    def names(resolved: Resolved) -> str:
        return str([item for item in flatten(resolved.stored).items() if type(item[1]) not in (int, float)])

    for resolved in {names(resolved): resolved for resolved in every}.values():
        fetch_inputs(resolved)


def write_config(run: Run, resolved: Resolved) -> None:
    origins = {dotted(key): str(node.place) for key, node in resolved.origins.leaves()}
    ConfigRecord(values=resolved.stored, origins=origins).write(run.dir / "config.json")


def _write_run(
    run: Run,
    resolved: Resolved,
    dispatch: Dispatch,
    origin: Origin | None,
    commit: str | None,
    sweep: str | None = None,
    varied: dict[str, str] | None = None,
) -> None:
    write_config(run, resolved)
    record = RunRecord(
        experiment=resolved.experiment.name,
        method=resolved.recipe.name,
        project=resolved.project,
        created=time.time(),
        objective=resolved.recipe.objective,
        maximize=resolved.recipe.maximize,
        commit=commit,
        sweep=sweep,
        varied=varied or {},
        init_from=origin,
        launches=(dispatch.launch(resolved.inputs).but(plan=fit(resolved, dispatch.profile).record),),
    )
    run.save(record)


@contextmanager
def unless_submitted(runs: Sequence[Run], home: Path) -> Iterator[None]:
    """A submission that fails leaves nothing behind, unless a part of it is in the queue."""
    try:
        yield
    except BaseException as error:
        if not any((run.dir / "run.json").exists() and submitted(run) for run in runs):
            for folder in (*(run.dir for run in runs), home):
                shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise JobError(f"{home.parent} is full; run `tp job clean`, or set TP_RUNS_DIR elsewhere") from None
        raise
