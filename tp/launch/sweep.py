"""`tp sweep`: the steps of `tp submit` for each variant, with one snapshot and one Slurm array."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tp.cluster.profiles import Profile
from tp.config.schema import NotKnownYet
from tp.errors import InputError
from tp.inspection.inspector import Inspector
from tp.inspection.steps import loop_key
from tp.lab import snapshot
from tp.lab.lab import Experiment
from tp.lab.resolve import Resolved
from tp.lab.snapshot_files import ARCHIVE, pack
from tp.launch.dispatch import Queueing
from tp.launch.forecast import Forecaster
from tp.launch.inputs import inspected, with_inputs
from tp.launch.pinning import loose_code_notices, pin_new_runs
from tp.launch.preflight import CheckedRun, check_variants, config_warnings
from tp.launch.site_warnings import site_warnings
from tp.launch.submission import Started, Submission, unless_submitted
from tp.launch.submit import checked_origin, write_run
from tp.loop.undeclared import as_method
from tp.runs.init_from import link, secure_weights
from tp.runs.records import EarlyStop, Origin, SweepRecord
from tp.runs.run import Run


def prepare_sweep(
    experiment: Experiment,
    profile: Profile,
    overrides: Sequence[str],
    queueing: Queueing,
    init_from: str | None = None,
    *,
    variants: Sequence[Mapping[str, str]],
    max_parallel: int | None = None,
    early_stop: EarlyStop | None = None,
) -> "SweepSubmission":
    dispatch = queueing.dispatch(experiment.lab, profile, max_parallel, experiment.recipe)
    dispatch.require_arrays()
    settings = [(varied, [*overrides, *(f"{key}={value}" for key, value in varied.items())]) for varied in variants]
    checked = check_variants(experiment, dispatch.profile, settings)
    if early_stop:
        for run in checked:
            _require_rungs(run.resolved)
    origin = checked_origin(checked, dispatch, init_from, queueing.after)
    inspector = Inspector()
    checked = inspected(checked, inspector)
    home = dispatch.store.propose(experiment.name, sweep=True)
    return SweepSubmission(
        dispatch=dispatch,
        checked=checked,
        variants=variants,
        inspector=inspector,
        origin=origin,
        early_stop=early_stop,
        script=dispatch.array_script(home, len(checked)),
        warnings=config_warnings(checked) + _repeat_warnings(checked) + site_warnings(checked, dispatch),
    )


@dataclass(frozen=True, kw_only=True)
class SweepSubmission(Submission):
    checked: Sequence[CheckedRun]
    inspector: Inspector
    origin: Origin | None
    early_stop: EarlyStop | None

    def start(self, *, attached: bool) -> Started:
        dispatch, experiment = self.dispatch, self.checked[0].resolved.experiment
        dispatch.require_scheduler()
        checked = with_inputs(self.checked, self.inspector)
        in_queue = dispatch.forecast(self.script)
        forecaster = Forecaster(dispatch.store, self.inspector)
        home = dispatch.store.create(experiment.name, sweep=True)
        digits = len(str(len(checked) - 1))
        names = tuple(f"{home.name}-{index:0{digits}}" for index in range(len(checked)))
        runs = [Run(dispatch.store.dir / name) for name in names]
        with unless_submitted(runs, home):
            taken = snapshot.take(experiment, home / "snapshot")
            record = SweepRecord(runs=names, max_parallel=dispatch.max_parallel, early_stop=self.early_stop)
            record.write(home / "sweep.json")
            for run, variant, varied in zip(runs, checked, self.variants, strict=True):
                run.dir.mkdir()
                write_run(run, variant, dispatch, forecaster, self.origin, taken.commit, sweep=home.name, varied=varied)
            taken = pin_new_runs(runs, [variant.resolved for variant in checked], taken, self.origin)
            _give_archives(taken, runs)
            secure_weights(runs, waits=dispatch.dependency is not None)
            dispatch.queue_arrays(home, runs)
        new_warnings = [line for line in config_warnings(checked) if line not in self.warnings]
        notices = new_warnings + in_queue.warnings + taken.notices + loose_code_notices(checked[0].resolved)
        return Started(runs, home.name, notices)


def _give_archives(taken: snapshot.Snapshot, runs: Sequence[Run]) -> None:
    """Hard links to one archive take no more space, and no more of a quota on the number of files."""
    first, *others = (run.dir / ARCHIVE for run in runs)
    pack(taken.root, first)
    for archive in others:
        link(str(first), str(archive))


def _repeat_warnings(runs: Sequence[CheckedRun]) -> list[str]:
    distinct = {json.dumps(run.resolved.stored, default=str) for run in runs}
    repeats = len(runs) - len(distinct)
    return [f"warning: {repeats} of the runs have the same settings as another"] if repeats else []


def _require_rungs(resolved: Resolved) -> None:
    """A run is judged when it validates, so one that never does would silently go on to its end."""
    objective = resolved.recipe.objective
    if not objective.startswith("val/") or (method := as_method(resolved.config)) is None:
        return
    with suppress(NotKnownYet):
        loop = method.requirements().loop
        if loop.val_period == 0:
            key = loop_key(resolved.config, loop)
            name = f"{key}val_period" if key else "the period of validation"
            raise InputError(f"--early-stop compares runs by {objective}, and {name} is 0; set it to a number of steps")
